// A panel of float weights that are held as 16-bit integers:
//
//   a scale for each output (2 vectors) | octets of eight inputs
//
// An octet has four pairs of inputs, and a pair has a left and a right vector of words. Spare
// inputs have weights of zero, so they may meet anything.
//
// A scale is a power of two, so a bfloat16 weight keeps its eight significant bits, or is so small
// that it has fewer. Such a level is squeezed into 12 bits without loss: a byte of digits, and a
// four-bit code for the signed power of two that multiplies them. A squeezed octet has two vectors
// of codes and then one of digits for each pair. A half-word has the left side's byte and the right's.
// Decoding is bound by memory, so fewer bytes take less time.
#pragma once

#include <array>

#include "dispatch.h"
#include "int16.h"

namespace STANCHION_ISA {

constexpr int kOctet = 8;
constexpr int kInt16Block = 256;  // inputs whose products are summed exactly
constexpr size_t kInt16HeaderBytes = 2 * sizeof(Vec);

constexpr bool kCanSqueeze = kLanes >= 8;  // the narrower builds have no instruction for dot_bytes

constexpr size_t octet_bytes(bool is_squeezed) { return (is_squeezed ? 6 : 8) * sizeof(Words); }

constexpr size_t int16_panel_bytes(int inputs, bool is_squeezed) {
  return kInt16HeaderBytes + ceil_div(inputs, kOctet) * octet_bytes(is_squeezed);
}

STANCHION_INLINE Vec read_scales(const uint8_t* panel, int side) { return load_as<Vec>(panel + side * sizeof(Vec)); }

// Signed bytes, by code.
constexpr ByteTable kPowers = {1, 2, 4, 8, 16, 32, 64, 0, 0xff, 0xfe, 0xfc, 0xf8, 0xf0, 0xe0, 0xc0, 0};
// Two levels sum within 16 bits. Every stored type has this limit, so that squeezing changes no bit.
constexpr float kLargestWeight = 255 * 64;

using Sides = std::array<Words, 2>;

// A squeezed pair comes as its left side and the sum of both, which is cheaper than parting them.
template <bool IsSqueezed>
STANCHION_INLINE Sides read_pair(const uint8_t* octet, int pair) {
  const auto stored = [&](int index) { return load_as<Words>(octet + index * sizeof(Words)); };
  if (!IsSqueezed) return {stored(2 * pair), stored(2 * pair + 1)};
  const Words digits = stored(2 + pair), powers = look_up(kPowers, stored(pair / 2) >> pair % 2 * 4 & 0x0f0f0f0f);
  return {dot_bytes(digits & 0x00ff00ff, powers), dot_bytes(digits, powers)};
}

// A squeezed pair, as a plain octet holds it.
STANCHION_INLINE Sides parted(Sides summed) { return {summed[0], Words(Shorts(summed[1]) - Shorts(summed[0]))}; }

// One output's weights in a panel.
struct Int16Row {
  uint8_t* panel;
  int side, lane;
  int inputs;
  bool is_squeezed;

  void write(CacheType type, const void* weights) const;
  void read(float* out) const;
};

}  // namespace STANCHION_ISA
