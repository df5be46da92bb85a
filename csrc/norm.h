#pragma once

#include "numerics.h"

namespace STANCHION_ISA {

inline void rms_norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  const float squares = sum(width, [&](int i) {
    const Vec value = load_first(x + i, width - i);
    return value * value;
  });
  const float scale = 1 / std::sqrt(squares / float(width) + epsilon);
  for (int i = 0; i < width; i += kLanes) {
    const int count = width - i;
    store_first(out + i, load_first(x + i, count) * scale * load_first(weight + i, count), count);
  }
}

}  // namespace STANCHION_ISA
