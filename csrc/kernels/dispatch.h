// Turns run-time choices into template arguments.
#pragma once

#include <type_traits>

#include "vec.h"

namespace STANCHION_ISA {

enum class CacheType { float32, float16, bfloat16, fp8, int16 };

// Calls body(T{}) with the float type that `type` names.
template <class Body>
STANCHION_INLINE void with_type(CacheType type, Body body) {
  switch (type) {
    case CacheType::float32: return body(float{});
    case CacheType::float16: return body(Float16{});
    case CacheType::bfloat16: return body(BFloat16{});
    case CacheType::fp8: return body(Float8{});
    case CacheType::int16: return;  // its values mean nothing without their scales
  }
}

constexpr size_t size_of(CacheType type) {
  return type == CacheType::float32 ? 4 : type == CacheType::fp8 ? 1 : 2;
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
