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

// A sum's running totals.
struct Totals {
  static constexpr int kParts = kLogicalLanes / kLanes;
  Vec parts[kParts] = {};

  STANCHION_INLINE float sum() {
    STANCHION_UNROLL for (int half = kParts / 2; half > 0; half /= 2) {
      STANCHION_UNROLL for (int part = 0; part < half; part++) parts[part] += parts[part + half];
    }
    return fold(parts[0], [](auto a, auto b) { return a + b; });
  }
};

// Sums term(i) for i = 0, kLanes, ... below `count`. Lanes at or past `count` must be zero.
template <class Term>
STANCHION_INLINE float sum(int count, Term term) {
  Totals totals;
  for (int i = 0; i < count; i += kLogicalLanes) {
    STANCHION_UNROLL for (int part = 0; part < Totals::kParts; part++) {
      if (i + part * kLanes < count) totals.parts[part] += term(i + part * kLanes);
    }
  }
  return totals.sum();
}

// The largest absolute values so far. As integers, magnitudes keep their order and NaN is the largest.
struct Magnitudes {
  Ints largest{};

  STANCHION_INLINE void add(Vec values) {
    const Ints magnitude = Ints(values) & 0x7fffffff;
    largest = magnitude > largest ? magnitude : largest;
  }

  STANCHION_INLINE float peak() const { return std::bit_cast<float>(fold(largest, [](auto a, auto b) { return a > b ? a : b; })); }
};

// The largest absolute value, or NaN.
STANCHION_INLINE float magnitude_of(const float* values, int count) {
  Magnitudes largest;
  for (int i = 0; i < count; i += kLanes) largest.add(load_first(values + i, count - i));
  return largest.peak();
}

// The largest value that is not NaN, or minus infinity.
STANCHION_INLINE float maximum(const float* values, int count) {
  Vec best = splat(-kInfinity);
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    Vec part = splat(-kInfinity);  // so that only one in four waits for the one before
    STANCHION_UNROLL for (int v = 0; v < 4; v++) part = max(load(values + i + v * kLanes), part);
    best = max(part, best);
  }
  for (; i < count; i += kLanes) best = max(load_first(values + i, count - i, -kInfinity), best);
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
  return zero_if_less(x, splat(-87.0f), series * Vec(Words(shifted) << 23));
}

// 2^x for x in [-126, 127], within 3e-6 of its size: enough for what is then rounded to 16 bits.
STANCHION_INLINE Vec coarse_exp2(Vec x) {
  const Vec shift = splat(0x1.8p23f + 127), shifted = x + shift, r = x - (shifted - shift);
  Vec series = splat(0.00958285322f);
  for (float coefficient : {0.0559064262f, 0.240240986f, 0.693124193f, 1.0f}) series = fma(series, r, splat(coefficient));
  return series * Vec(Words(shifted) << 23);
}

STANCHION_INLINE Vec times_sigmoid(Vec x, Vec y) { return x / (1.0f + exp(min(splat(88.0f), -y))); }
STANCHION_INLINE Vec sigmoid(Vec x) { return times_sigmoid(splat(1), x); }

// Within 2e-7, though not relatively so near 0.
STANCHION_INLINE Vec tanh(Vec x) {
  const Vec decay = exp(min(splat(80.0f), -2.0f * x));
  return (1.0f - decay) / (1.0f + decay);
}

// Within 3e-7, by formula 26.2.17 of Abramowitz and Stegun.
STANCHION_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1.0f / fma(max(x, -x), splat(0.2316419f), splat(1));
  Vec series = splat(1.330274429f);
  for (float coefficient : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = fma(series, t, splat(coefficient));
  }
  const Vec tail = series * t * (0.3989422804f * exp(-0.5f * x * x));
  return x > 0.0f ? 1.0f - tail : tail;
}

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

inline float softplus(float x) { return x < 20 ? float(log(1.0 + exp(splat(x))[0])) : x; }

}  // namespace STANCHION_ISA
