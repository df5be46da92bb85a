// Where cores that share an instruction set want different code. No choice here changes a result.
#pragma once

#include "vec.h"

namespace STANCHION_ISA {

#if defined(__x86_64__)
inline const bool kIsIntel = (__builtin_cpu_init(), __builtin_cpu_is("intel"));
#else
constexpr bool kIsIntel = false;
#endif

// AMD's cores with AVX-512: Zen 5, which has been timed, and Zen 4. The narrower builds compile nothing for them.
inline bool is_wide_zen() {
#if defined(STANCHION_AVX512)
  return !kIsIntel;
#else
  return kLanes == 16;  // so that the `wide` check runs their code on any CPU
#endif
}

}  // namespace STANCHION_ISA
