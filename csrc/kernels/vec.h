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

#if defined(STANCHION_AVX512) || defined(STANCHION_WIDE)  // the second has its shapes on any CPU, for checks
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
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));
using Octets = uint8_t __attribute__((vector_size(kLanes)));
using ByteTable = uint8_t __attribute__((vector_size(16)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};
enum class Float8 : uint8_t {};  // e4m3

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
  int any = 0;
  for (int i = 0; i < kLanes; i++) any |= greater[i];
  return any;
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

// Zero where a < b, and x elsewhere.
STANCHION_INLINE Vec zero_if_less(Vec a, Vec b, Vec x) {
#if defined(STANCHION_AVX2)  // GCC would blend, on the ports that multiply
  return _mm256_andnot_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ), x);
#else
  return a < b ? Vec{} : x;
#endif
}

// Each lane's low 16 bits, first a's and then b's.
STANCHION_INLINE Words low_halves(Words a, Words b) {
#if defined(STANCHION_AVX512)  // GCC would join the two halves through memory, and the load would stall
  const Words evens = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x40004 + 0x20000;
  return Words(_mm512_permutex2var_epi16(__m512i(a), __m512i(evens), __m512i(b)));
#elif defined(STANCHION_AVX2)
  return Words(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(a & 0xffff), __m256i(b & 0xffff)), 0xd8));
#else
  const Halves both[] = {__builtin_convertvector(a, Halves), __builtin_convertvector(b, Halves)};
  return load_as<Words>(both);
#endif
}

// Each lane's low byte.
STANCHION_INLINE Octets narrow(Words x) {
#if defined(STANCHION_AVX512)  // GCC would move them one by one
  return Octets(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(x)));
#elif defined(STANCHION_AVX2)
  const __m256i bytes = _mm256_shuffle_epi8(__m256i(x), _mm256_set1_epi32(0x0c080400));
  return Octets(_mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1))));
#else
  return __builtin_convertvector(x, Octets);
#endif
}

STANCHION_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
STANCHION_INLINE Vec load(const Float16* from) { return from_float16(load_as<Halves>(from)); }
STANCHION_INLINE Vec load(const BFloat16* from) { return Vec(widen(load_as<Halves>(from)) << 16); }

// A 256th of each e4m3 value, which is what its bits give as a float16's. NaN reads as 480 / 256.
STANCHION_INLINE Vec load_unscaled(const Float8* from) {
  // Adding the sign bit to itself moves it up one place, past float16's wider exponent.
  const Halves shifted = widen_to_halves(load_as<Octets>(from)) << 7;
  return from_float16(shifted + (shifted & 0x4000));
}
STANCHION_INLINE Vec load(const Float8* from) { return load_unscaled(from) * 256.0f; }

STANCHION_INLINE void store(float* to, Vec x) { store_as(to, x); }
STANCHION_INLINE void store(Float16* to, Vec x) { store_as(to, to_float16(x)); }
STANCHION_INLINE void store(BFloat16* to, Vec x) {
  const Words nearest_even = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  store_as(to, __builtin_convertvector(x == x ? nearest_even : Words{} + 0x7fc0, Halves));
}
// Saturates at 448.
STANCHION_INLINE void store(Float8* to, Vec x) {
  const Words magnitude = Words(min(splat(448.0f), Vec(Words(x) & 0x7fffffff)));
  // Floats from 2^14 on are spaced like subnormal e4m3 values, so the addition does the rounding.
  const Words subnormal = Words(Vec(magnitude) + 0x1p14f) - Words(splat(0x1p14f));
  const Words normal = (magnitude - (120u << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
  const Words bits = (Vec(magnitude) < 0x1p-6f ? subnormal : normal) | (Words(x) >> 24 & 0x80);
  store_as(to, narrow(x == x ? bits : Words{} + 0x7f));
}

// Reads at most `count` values; the other lanes get `fill`.
STANCHION_INLINE Vec load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]] return load(from);
#if defined(STANCHION_AVX512)
  return _mm512_mask_loadu_ps(splat(fill), (1 << (count > 0 ? count : 0)) - 1, from);
#endif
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
STANCHION_INLINE Ints truncated(Vec x) { return __builtin_convertvector(x, Ints); }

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

// Replaces each byte, which is below 16, with that entry of the table.
STANCHION_INLINE Words look_up(ByteTable table, Words indexes) {
#if defined(STANCHION_AVX512)
  return Words(_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, __m128i(table)), __m512i(indexes)));
#elif defined(STANCHION_AVX2)
  return Words(_mm256_shuffle_epi8(_mm256_set_m128i(__m128i(table), __m128i(table)), __m256i(indexes)));
#elif defined(STANCHION_NEON)
  return Words(vqtbl1q_u8(table, uint8x16_t(indexes)));
#else
  uint8_t bytes[sizeof indexes];
  store_as(bytes, indexes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_as<Words>(bytes);
#endif
}

// The exact sum, in each lane, of up to 32 products. A running total starts at zero. Each call of
// `add` brings four unsigned weights of `Bits` bits a lane, one to a byte, and four inputs in
// -127..127. `finish` takes the inputs' sum. Dot<4> can also sum 16 with weights below 32.
// For Dot<8>, each pair of inputs must sum to within 128 of zero: AVX2 adds their products in 16 bits.
template <int Bits>
struct Dot {
#if defined(STANCHION_AVX512)
  static Ints add(Ints total, Words weights, int32_t inputs) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(weights), "v"(Ints{} + inputs));
    return total;
  }
  static Ints finish(Ints total, int32_t) { return total; }
#elif defined(STANCHION_AVX2)
  static Ints add(Ints total, Words weights, int32_t inputs) {
    const __m256i x = _mm256_set1_epi32(inputs);
    if constexpr (Bits == 4) {  // all 16 products of a half-lane fit in 16 bits
      total = Ints(_mm256_add_epi16(__m256i(total), _mm256_maddubs_epi16(__m256i(weights), x)));
    } else {
      total += add_pairs(_mm256_maddubs_epi16(__m256i(weights), x));
    }
    asm volatile("" : "+x"(total));
    return total;
  }
  static Ints finish(Ints total, int32_t) { return Bits == 4 ? add_pairs(__m256i(total)) : total; }
  static Ints add_pairs(__m256i x) { return Ints(_mm256_madd_epi16(x, _mm256_set1_epi16(1))); }
#else
  static constexpr int kCentre = Bits == 8 ? 128 : 0;  // makes the weights signed bytes

  static Ints add(Ints total, Words weights, int32_t inputs) {
    const Words centred = weights ^ kCentre * 0x01010101u;
#if defined(STANCHION_NEON)
    total = vdotq_s32(total, int8x16_t(centred), int8x16_t(vdupq_n_s32(inputs)));
#else
    STANCHION_UNROLL for (int shift = 24; shift >= 0; shift -= 8) {
      total += (Ints(centred << shift) >> 24) * (int32_t(uint32_t(inputs) << shift) >> 24);
    }
#endif
    return total;
  }
  static Ints finish(Ints total, int32_t sum) { return total + kCentre * sum; }
#endif
};

STANCHION_INLINE Words splat_word(const void* from) { return Words{} + load_as<uint32_t>(from); }

// Keeps GCC from putting a value off until its first use. Only the AVX2 build's tiles need that.
STANCHION_INLINE void compute_now([[maybe_unused]] Words& value) {
#if defined(STANCHION_AVX2)
  asm volatile("" : "+x"(value));
#endif
}

// One of a word's two bfloat16s.
STANCHION_INLINE Vec widen_half(Words pair, int half) { return Vec(half ? pair & 0xffff0000 : pair << 16); }

// Adds the two products of each lane's signed halves. The total wraps.
//
// Volatile assembly keeps these in order. Left alone, GCC gathers a loop's operands first, and spills.
STANCHION_INLINE Ints dot_pairs(Words a, Words b, Ints total) {
#if defined(STANCHION_AVX512)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#elif defined(STANCHION_AVX2)
  total = Ints(_mm256_add_epi32(__m256i(total), _mm256_madd_epi16(__m256i(a), __m256i(b))));
  asm volatile("" : "+x"(total));
#elif defined(STANCHION_NEON)
  const auto upper = [](Words x) { return vshrn_n_s32(int32x4_t(x), 16); };
  const int32x4_t lower = vmlal_s16(total, vmovn_s32(int32x4_t(a)), vmovn_s32(int32x4_t(b)));
  total = vmlal_s16(lower, upper(a), upper(b));
#else
  const Ints lower = (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16), upper = (Ints(a) >> 16) * (Ints(b) >> 16);
  total = Ints(Words(total) + Words(lower) + Words(upper));
#endif
  return total;
}

// Each half-word wraps by itself. See dot_pairs for the assembly.
STANCHION_INLINE Words add_halves(Words a, Words b) {
#if defined(STANCHION_AVX512)
  Words sum;
  asm volatile("vpaddw %2, %1, %0" : "=v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  using Unsigned = uint16_t __attribute__((vector_size(sizeof(Words))));
  return Words(Unsigned(a) + Unsigned(b));
#endif
}

STANCHION_INLINE bool any_differ(Words a, Words b) {
#if defined(STANCHION_AVX512)
  return _mm512_cmpneq_epi32_mask(__m512i(a), __m512i(b));
#else
  return std::memcmp(&a, &b, sizeof a);
#endif
}

// In each half-word, the sum of its two unsigned bytes times their signed ones. It must fit.
STANCHION_INLINE Words dot_bytes(Words unsigned_bytes, Words signed_bytes) {
#if defined(STANCHION_AVX512)
  return Words(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
#elif defined(STANCHION_AVX2)
  return Words(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
#else
  const Shorts low = Shorts(unsigned_bytes & 0x00ff00ff) * (Shorts(signed_bytes << 8) >> 8);
  return Words(low + Shorts(unsigned_bytes >> 8 & 0x00ff00ff) * (Shorts(signed_bytes) >> 8));
#endif
}

// Writes each lane's low 16 bits to one half of a word. Another thread may be writing the other halves.
STANCHION_INLINE void store_halves(void* words, int half, Words x, int count) {
#if defined(STANCHION_AVX512)
  _mm512_mask_storeu_epi16(words, 0x55555555u >> 2 * (kLanes - count) << half, __m512i(x << 16 * half));
#else
  for (int i = 0; i < count; i++) store_as(static_cast<uint16_t*>(words) + 2 * i + half, uint16_t(x[i]));
#endif
}

constexpr int kNoLevel = 4;  // for a line that is read once, and is not to be kept

// Asks for a line in the second-level cache, or in the first. The address need not be valid.
template <int Level = 2>
STANCHION_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 4 - Level);
  asm volatile("");  // GCC deletes a call or a loop that does nothing but prefetch
}

template <int Level = 2, class T>
STANCHION_INLINE void prefetch(const T* first, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(T)) prefetch<Level>(first + i);
}

// Takes lines from the other cores that have read them. A store would do so too, but one at a time.
template <class T>
STANCHION_INLINE void prefetch_to_write(const T* first, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(T)) {
#if defined(__x86_64__)
    asm volatile("prefetchw (%0)" : : "r"(first + i));  // does nothing on Haswell
#else
    __builtin_prefetch(first + i, 1);
    asm volatile("");
#endif
  }
}

}  // namespace STANCHION_ISA
