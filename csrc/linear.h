#pragma once

#include "matrix.h"
#include "scratch.h"

namespace STANCHION_ISA {

// out = x * matrix^T + bias, then silu(gate) * up if the matrix is gated, then + residual.
// Each product is one chain of FMAs in input order, whatever the tile or thread.
struct Linear {
  Matrix matrix;
  const float* bias;  // one per stored row, or null
  const float* x;
  const float* residual;  // or null
  float* out;

  void run(Pool& pool, Scratch& scratch, int rows) const;
};

}  // namespace STANCHION_ISA
