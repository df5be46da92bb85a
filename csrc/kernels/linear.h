#pragma once

#include <span>

#include "matrix.h"
#include "scratch.h"

namespace STANCHION_ISA {

// Rows of a buffer: all of them in order, or those that `picks` names.
template <class T>
struct RowView {
  T* data = nullptr;
  size_t stride = 0;
  const int* picks = nullptr;

  T* operator[](int row) const { return data + (picks ? picks[row] : row) * stride; }
};

// out = x * matrix^T + bias, then silu(gate) * up if the matrix is gated, then + residual.
struct Product {
  const Matrix* matrix;
  int rows;
  RowView<const float> x;
  RowView<float> out;
  RowView<const float> residual = {};
};

// Computes independent products as one job, so that small ones still keep the threads level.
void multiply(Pool& pool, Scratch& scratch, std::span<const Product> products);

}  // namespace STANCHION_ISA
