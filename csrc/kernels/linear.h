#pragma once

#include <functional>
#include <span>

#include "activation.h"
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

// Ops that each read and write only the row that they are given.
struct RowOps {
  std::vector<std::function<void(size_t)>> ops;

  void operator()(size_t row) const {
    for (const auto& op : ops) op(row);
  }
};

// out = x * matrix^T + bias + the row's adapter's delta, then the activation (of the gate, in a
// gated matrix), then + residual.
struct Product {
  const Matrix* matrix;
  int rows;
  RowView<const float> x;
  RowView<float> out;
  Activation activation = {};
  RowView<const float> residual = {};
  const int* slots = nullptr;  // of each row's adapter, or null
  const RowOps* before = nullptr;  // run on each row as it is packed, which saves a barrier; not with slots

  const Adapter* adapter(int row) const { return slots ? matrix->adapter(slots[row]) : nullptr; }

  // Past the rows from `row` on, and before `end`, that have its slot.
  int end_of_run(int row, int end) const {
    return int(std::find_if(slots + row, slots + end, [&](int slot) { return slot != slots[row]; }) - slots);
  }
};

// Computes independent products as one job, so that small ones still keep the threads level.
void multiply(Pool& pool, Scratch& scratch, std::span<const Product> products);

}  // namespace STANCHION_ISA
