#pragma once

#include "numerics.h"

namespace STANCHION_ISA {

// RMS normalisation, or LayerNorm if centred.
struct Norm {
  int width = 0;
  float epsilon = 0;
  const float* weight = nullptr;
  const float* bias = nullptr;  // or null
  bool centred = false;
  int groups = 1;  // equal parts of the width, each normalised on its own

  // `out` may be `x`.
  void apply(const float* x, float* out) const;
};

}  // namespace STANCHION_ISA
