#pragma once

#include "dispatch.h"
#include "numerics.h"

namespace STANCHION_ISA {

// As stanchion.ops.Activation defines them. NaN passes through each.
struct Activation {
  enum class Kind { none, silu, gelu, relu2, sigmoid, softcap, clamped_swiglu, gelu_erf };

  Kind kind = Kind::none;
  float limit = 0;

  STANCHION_INLINE Vec operator()(Vec x) const {
    switch (kind) {
      case Kind::none: break;
      case Kind::silu: return times_sigmoid(x, x);
      // (1 + tanh y) / 2 is sigmoid(2y).
      case Kind::gelu: return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
      case Kind::gelu_erf: return x * normal_cdf(x);
      case Kind::relu2: return max(Vec{}, x) * max(Vec{}, x);
      case Kind::sigmoid: return sigmoid(x);
      case Kind::softcap: return limit * tanh(x / limit);
      case Kind::clamped_swiglu: x = min(splat(limit), x); return times_sigmoid(x, 1.702f * x);
    }
    return x;
  }

  // Calls body(a copy whose kind the compiler knows), which takes the choice out of a loop.
  template <class Body>
  STANCHION_INLINE void with_fixed_kind(Body body) const {
    with_count<int(Kind::gelu_erf) + 1>(int(kind) + 1, [&](auto n) { body(Activation{Kind(n() - 1), limit}); });
  }

  STANCHION_INLINE Vec gate(Vec gate, Vec up) const {
    if (kind == Kind::clamped_swiglu) up = max(splat(-limit), min(splat(limit), up)) + 1.0f;
    return (*this)(gate) * up;
  }
};

}  // namespace STANCHION_ISA
