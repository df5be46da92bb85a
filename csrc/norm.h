#pragma once

#include "numerics.h"

namespace STANCHION_ISA {

// RMS normalisation. `out` may be `x`.
struct Norm {
  int width = 0;
  float epsilon = 0;
  const float* weight = nullptr;
  const float* bias = nullptr;  // or null

  void apply(const float* x, float* out) const {
    const float squares = sum(width, [&](int i) {
      const Vec value = load_first(x + i, width - i);
      return value * value;
    });
    const float scale = 1 / std::sqrt(squares / float(width) + epsilon);
    for (int i = 0; i < width; i += kLanes) {
      const int count = width - i;
      const Vec value = load_first(x + i, count) * scale * load_first(weight + i, count);
      store_first(out + i, bias ? value + load_first(bias + i, count) : value, count);
    }
  }
};

}  // namespace STANCHION_ISA
