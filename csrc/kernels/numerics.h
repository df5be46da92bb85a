// Reductions and elementary functions whose bits are the same on every instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "vec.h"

namespace STANCHION_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A sum has this many running totals whatever the vector width.
constexpr int kLogicalLanes = 16;

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Combines the lanes in a fixed tree: each of the first half with its partner in the second.
template <int Half = kLanes / 2, class V, class Combine>
STANCHION_INLINE auto fold(V lanes, Combine combine) {
  if constexpr (Half == 0) {
    return lanes[0];
  } else {
    const V partners = shuffle(lanes, lanes, [](int lane) { return lane ^ Half; });
    return fold<Half / 2>(combine(lanes, partners), combine);
  }
}

// Sums term(i) for i = 0, kLanes, ... below `count`. Lanes at or past `count` must be zero.
template <class Term>
STANCHION_INLINE float sum(int count, Term term) {
  constexpr int kParts = kLogicalLanes / kLanes;
  Vec totals[kParts] = {};
  for (int i = 0; i < count; i += kLogicalLanes) {
    STANCHION_UNROLL for (int part = 0; part < kParts; part++) {
      if (i + part * kLanes < count) totals[part] += term(i + part * kLanes);
    }
  }
  STANCHION_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
    STANCHION_UNROLL for (int part = 0; part < half; part++) totals[part] += totals[part + half];
  }
  return fold(totals[0], [](auto a, auto b) { return a + b; });
}

// The largest value that is not NaN, or minus infinity.
STANCHION_INLINE float maximum(const float* values, int count) {
  Vec best = splat(-kInfinity);
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) best = max(load(values + i), best);
  if (i < count) best = max(load_first(values + i, count - i, -kInfinity), best);
  return fold(best, [](auto a, auto b) { return a > b ? a : b; });
}

// e^x for x <= 88, within 3 ulp. Exactly 0 below -87 and exactly 1 at 0; NaN passes through.
STANCHION_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 leaves the nearest integer, plus the exponent's bias, in the low bits.
  const Vec shift = splat(0x1.8p23f + 127);
  const Vec shifted = fma(x, splat(1.44269504f), shift), n = shifted - shift;
  const Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0x1.62e4p-1f), x));
  Vec series = splat(1.0f / 720);
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(coefficient));
  }
  return x < -87.0f ? Vec{} : series * Vec(Words(shifted) << 23);
}

STANCHION_INLINE Vec silu(Vec x) { return x / (1.0f + exp(min(splat(88.0f), -x))); }

// ln x for finite x > 0, from the series of 2 atanh((m - 1) / (m + 1)).
inline double log(double x) {
  int exponent;
  double m = std::frexp(x, &exponent);
  if (m < 0.7071067811865476) m *= 2, exponent--;
  const double z = (m - 1) / (m + 1);
  double series = 0;
  for (int odd = 21; odd > 0; odd -= 2) series = series * (z * z) + 1.0 / odd;
  return 2 * z * series + exponent * 0.6931471805599453;
}

}  // namespace STANCHION_ISA
