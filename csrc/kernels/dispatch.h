// Turns run-time choices into template arguments.
#pragma once

#include <type_traits>

#include "vec.h"

namespace STANCHION_ISA {

enum class FloatType { float32, float16, bfloat16 };

constexpr size_t size_of(FloatType type) { return type == FloatType::float32 ? 4 : 2; }

// Calls body(T{}) with the element type that `type` names.
template <class Body>
STANCHION_INLINE void with_type(FloatType type, Body body) {
  switch (type) {
    case FloatType::float32: return body(float{});
    case FloatType::float16: return body(Float16{});
    case FloatType::bfloat16: return body(BFloat16{});
  }
}

// Calls body(count) with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
STANCHION_INLINE void with_count(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

}  // namespace STANCHION_ISA
