// Where cores that share an instruction set want different code. No choice here changes a result.
#pragma once

#include "vec.h"

namespace STANCHION_ISA {

#if defined(__x86_64__)
inline const bool kIsIntel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
#else
constexpr bool kIsIntel = false;
#endif

// Of these, only Zen 5 has been timed.
inline bool is_wide_zen() {
#if defined(STANCHION_AVX512)
  return !kIsIntel;
#else
  return kLanes == 16;  // so that a check in those shapes runs that code on any CPU
#endif
}

}  // namespace STANCHION_ISA
