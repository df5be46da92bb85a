// The one header that knows the instruction set. Every operation works lane by lane and rounds
// as IEEE 754 says, so the vector width cannot change a result.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(STANCHION_AVX512) || defined(STANCHION_AVX2)
#include <immintrin.h>
#elif defined(STANCHION_NEON)
#include <arm_neon.h>
#endif

#define STANCHION_INLINE inline __attribute__((always_inline))
// For an inner loop that needs every register to itself.
#define STANCHION_KERNEL __attribute__((noinline))
#define STANCHION_UNROLL _Pragma("GCC unroll 32")

namespace STANCHION_ISA {

#if defined(STANCHION_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(STANCHION_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Octets = uint8_t __attribute__((vector_size(kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class V>
STANCHION_INLINE V load_as(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
STANCHION_INLINE void store_as(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Subtracting zero keeps every value, -0 included, and compiles to a broadcast.
STANCHION_INLINE Vec splat(float x) { return x - Vec{}; }
STANCHION_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
STANCHION_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

#if defined(STANCHION_AVX512)

STANCHION_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
STANCHION_INLINE bool any_greater(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
STANCHION_INLINE Words widen(Halves h) { return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(h))); }
STANCHION_INLINE Ints widen(Octets o) { return Ints(_mm512_maskz_cvtepu8_epi32(0xffff, __m128i(o))); }
STANCHION_INLINE Halves widen_to_halves(Octets o) { return Halves(_mm256_cvtepu8_epi16(__m128i(o))); }
STANCHION_INLINE Vec from_float16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
STANCHION_INLINE Halves to_float16(Vec x) {
  return Halves(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(STANCHION_AVX2)

STANCHION_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
STANCHION_INLINE bool any_greater(Vec a, Vec b) { return _mm256_movemask_ps(Vec(a > b)); }
STANCHION_INLINE Words widen(Halves h) { return Words(_mm256_cvtepu16_epi32(__m128i(h))); }
STANCHION_INLINE __m128i low_half(Octets o) { return _mm_cvtsi64_si128(int64_t(o)); }
STANCHION_INLINE Ints widen(Octets o) { return Ints(_mm256_cvtepu8_epi32(low_half(o))); }
STANCHION_INLINE Halves widen_to_halves(Octets o) { return Halves(_mm_cvtepu8_epi16(low_half(o))); }
STANCHION_INLINE Vec from_float16(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
STANCHION_INLINE Halves to_float16(Vec x) {
  return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(STANCHION_NEON)

STANCHION_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
STANCHION_INLINE bool any_greater(Vec a, Vec b) { return vmaxvq_u32(vcgtq_f32(a, b)); }
STANCHION_INLINE Words widen(Halves h) { return vmovl_u16(h); }
STANCHION_INLINE Ints widen(Octets o) { return __builtin_convertvector(o, Ints); }
STANCHION_INLINE Halves widen_to_halves(Octets o) { return __builtin_convertvector(o, Halves); }
STANCHION_INLINE Vec from_float16(Halves h) { return vcvt_f32_f16(vreinterpret_f16_u16(h)); }
STANCHION_INLINE Halves to_float16(Vec x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }

#else

STANCHION_INLINE Vec fma(Vec a, Vec b, Vec c) {
  for (int i = 0; i < kLanes; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

STANCHION_INLINE bool any_greater(Vec a, Vec b) {
  const Ints greater = a > b;
  return greater[0] | greater[1] | greater[2] | greater[3];
}

STANCHION_INLINE Words widen(Halves h) { return __builtin_convertvector(h, Words); }
STANCHION_INLINE Ints widen(Octets o) { return __builtin_convertvector(o, Ints); }
STANCHION_INLINE Halves widen_to_halves(Octets o) { return __builtin_convertvector(o, Halves); }

STANCHION_INLINE Vec from_float16(Halves h) {
  const Words bits = widen(h), magnitude = (bits & 0x7fff) << 13;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  const Words finite = Words(Vec(magnitude) * 0x1p112f);
  return Vec((magnitude >= 0x7c00u << 13 ? magnitude | 0x7f800000 : finite) | (bits >> 15 << 31));
}

STANCHION_INLINE Halves to_float16(Vec x) {
  const Words magnitude = Words(x) & 0x7fffffff, zero{};
  // Floats in [0.5, 1) are spaced like subnormal halves, so the addition does the rounding.
  const Words subnormal = Words(Vec(magnitude) + 0.5f) - Words(splat(0.5f));
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Words bits = Vec(magnitude) < 0x1p-14f ? subnormal : normal;
  bits = Vec(magnitude) >= 0x1p16f ? zero + 0x7c00 : bits;
  bits = magnitude > 0x7f800000 ? zero + 0x7e00 : bits;
  return __builtin_convertvector(bits | (Words(x) >> 16 & 0x8000), Halves);
}

#endif

STANCHION_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
STANCHION_INLINE Vec load(const Float16* from) { return from_float16(load_as<Halves>(from)); }
STANCHION_INLINE Vec load(const BFloat16* from) { return Vec(widen(load_as<Halves>(from)) << 16); }

STANCHION_INLINE void store(float* to, Vec x) { store_as(to, x); }
STANCHION_INLINE void store(Float16* to, Vec x) { store_as(to, to_float16(x)); }
STANCHION_INLINE void store(BFloat16* to, Vec x) {
  const Words nearest_even = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  store_as(to, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves));
}

// Reads at most `count` values; the other lanes get `fill`.
STANCHION_INLINE Vec load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]] return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; i++) lanes[i] = i < count ? from[i] : fill;
  return load(lanes);
}

// Writes at most `count` values.
template <class T>
STANCHION_INLINE void store_first(T* to, Vec x, int count) {
  if (count >= kLanes) [[likely]] return store(to, x);
  T lanes[kLanes];
  store(lanes, x);
  for (int i = 0; i < count; i++) to[i] = lanes[i];
}

STANCHION_INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }

// Lane i of the result is lane Source{}(i) of a and b laid end to end.
template <class V, class Source, int... Lane>
STANCHION_INLINE V shuffle(V a, V b, Source, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Source{}(Lane)...);
#else
  return __builtin_shuffle(a, b, Ints{Source{}(Lane)...});
#endif
}

template <class V, class Source>
STANCHION_INLINE V shuffle(V a, V b, Source source) {
  return shuffle(a, b, source, std::make_integer_sequence<int, kLanes>{});
}

STANCHION_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr auto zip_low = [](int lane) { return lane / 2 + lane % 2 * kLanes; };
  constexpr auto zip_high = [](int lane) { return kLanes / 2 + lane / 2 + lane % 2 * kLanes; };
  STANCHION_UNROLL for (int round = 1; round < kLanes; round *= 2) {
    Vec next[kLanes];
    STANCHION_UNROLL for (int i = 0; i < kLanes / 2; i++) {
      next[2 * i] = shuffle(rows[i], rows[i + kLanes / 2], zip_low);
      next[2 * i + 1] = shuffle(rows[i], rows[i + kLanes / 2], zip_high);
    }
    STANCHION_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = next[i];
  }
}

// The exact sum, in each lane, of up to 32 products (weight - zero) * input. Each call of `add`
// brings four unsigned weights of `Bits` bits a lane, one to a byte, and four inputs in -127..127.
// `minus_sum` is minus the sum of all the inputs.
template <int Bits>
class Dot {
 public:
#if defined(STANCHION_AVX512)
  void start(Ints zeros, int32_t minus_sum) {
    total_ = _mm512_madd_epi16(__m512i(zeros), _mm512_set1_epi32(minus_sum));
  }
  void add(Words weights, int32_t inputs) {
    total_ = _mm512_dpbusd_epi32(total_, __m512i(weights), _mm512_set1_epi32(inputs));
  }
  Ints total(Ints, int32_t) const { return Ints(total_); }

 private:
  __m512i total_;
#elif defined(STANCHION_AVX2)
  void start(Ints, int32_t) { total_ = _mm256_setzero_si256(); }
  void add(Words weights, int32_t inputs) {
    const __m256i x = _mm256_set1_epi32(inputs);
    if constexpr (Bits == 4) {  // all 16 products of a half-lane fit in 16 bits
      total_ = _mm256_add_epi16(total_, _mm256_maddubs_epi16(__m256i(weights), x));
    } else {  // centred, so that a pair of products cannot saturate
      const __m256i w = __m256i(weights ^ 0x80808080);
      const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
      total_ = _mm256_add_epi32(total_, add_pairs(pairs));
    }
    asm volatile("" : "+x"(total_));  // or the compiler gathers all the products first, and spills
  }
  Ints total(Ints zeros, int32_t minus_sum) const {
    const Ints centred = Bits == 4 ? zeros : (zeros - 128) & 0xffff;
    return Ints(Bits == 4 ? add_pairs(total_) : total_) +
           Ints(_mm256_madd_epi16(__m256i(centred), _mm256_set1_epi32(minus_sum)));
  }

 private:
  static __m256i add_pairs(__m256i x) { return _mm256_madd_epi16(x, _mm256_set1_epi16(1)); }
  __m256i total_;
#else
  void start(Ints zeros, int32_t minus_sum) { total_ = (zeros - kCentre) * minus_sum; }
  void add(Words weights, int32_t inputs) {
    const Words centred = weights ^ kCentre * 0x01010101u;
#if defined(STANCHION_NEON)
    total_ = vdotq_s32(total_, int8x16_t(centred), int8x16_t(vdupq_n_s32(inputs)));
#else
    STANCHION_UNROLL for (int shift = 24; shift >= 0; shift -= 8) {
      total_ += (Ints(centred << shift) >> 24) * (int32_t(uint32_t(inputs) << shift) >> 24);
    }
#endif
  }
  Ints total(Ints, int32_t) const { return total_; }

 private:
  static constexpr int kCentre = Bits == 8 ? 128 : 0;  // makes the weights signed bytes
  Ints total_;
#endif
};

// Asks for a line in the second-level cache. The address need not be valid.
STANCHION_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace STANCHION_ISA
