// Floats as 16-bit integers that share a scale. An x86 core adds two products of these in the time
// of one of floats, and their sum is exact.
//
// A block is scaled by its Euclidean norm, not by its largest value. A dot product is at most the
// product of the norms, so a whole block sums in 32 bits, and keeps about float16's precision.
#pragma once

#include "numerics.h"

namespace STANCHION_ISA {

// The norms of rounded blocks. Rounding adds up to half the root of a block's length to each.
constexpr float kActivationNorm = 32700, kWeightNorm = 65536;

// In attention, each key's share meets a column of values, whose norm is not known. That sum is at most
// the largest value times the shares' total. The total gets more of the 31 bits, since even attention
// spreads it over a whole segment.
constexpr float kLargestValue = 8175, kShareTotal = 261600, kLargestShare = 32700;

// Keeps a scale above zero, so that it has an inverse.
constexpr float kTiny = 1e-30f;

STANCHION_INLINE float norm_of(const float* x, int count) {
  return std::sqrt(kTiny + sum(count, [&](int i) {
    const Vec value = load_first(x + i, count - i);
    return value * value;
  }));
}

// The nearest integers to x * factor, in the low 16 bits. Adding 1.5 * 2^23 leaves them there.
STANCHION_INLINE Words levels_of(Vec x, float factor) { return Words(fma(x, splat(factor), splat(0x1.8p23f))); }

// An odd count ends with a zero.
STANCHION_INLINE void store_levels(const float* x, int count, float factor, void* out) {
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    store_as(static_cast<int16_t*>(out) + i, low_halves(levels_of(load(x + i), factor), levels_of(load(x + i + kLanes), factor)));
  }
  for (; i < count; i += kLanes) {
    const Halves levels = __builtin_convertvector(levels_of(load_first(x + i, count - i), factor), Halves);
    int16_t* to = static_cast<int16_t*>(out) + i;
    if (count - i >= kLanes) [[likely]] store_as(to, levels);
    else std::memcpy(to, &levels, round_up(count - i, 2) * sizeof *to);
  }
}

// Returns the scale, which is not finite if a value is not.
STANCHION_INLINE float round_activations(const float* x, int count, void* out) {
  const float norm = norm_of(x, count);
  store_levels(x, count, kActivationNorm / norm, out);
  return norm * (1 / kActivationNorm);
}

}  // namespace STANCHION_ISA
