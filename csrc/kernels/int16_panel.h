// A panel of float weights that are held as 16-bit integers:
//
//   a scale for each output (2 vectors) | octets of eight inputs
//
// An octet has four pairs of inputs, and a pair has a left and a right vector of words. Spare
// inputs have weights of zero, so they may meet anything.
//
// A scale is a power of two, so a bfloat16 weight keeps its eight significant bits, or is so small
// that it has fewer. Such a level is squeezed into 12 bits without loss: a byte of digits, and a
// four-bit code for the signed power of two that multiplies them. A side of a squeezed octet has a
// vector of codes and two of digits. Decoding is bound by memory, so fewer bytes take less time.
#pragma once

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

// Signed bytes, by code. A code that is masked out gives zero, which drops the other byte of a half-word.
constexpr ByteTable kPowers = {0, 1, 2, 4, 8, 16, 32, 64, 0, 0xff, 0xfe, 0xfc, 0xf8, 0xf0, 0xe0, 0xc0};
constexpr float kLargestWeight = 255 * 64;  // for every stored type, so that squeezing changes no bit

template <bool IsSqueezed>
STANCHION_INLINE Words read_pair(const uint8_t* octet, int pair, int side) {
  const auto stored = [&](int index) { return load_as<Words>(octet + (2 * index + side) * sizeof(Words)); };
  if (!IsSqueezed) return stored(pair);
  const Words codes = stored(0) >> pair / 2 * 4 & 0x000f000fu << pair % 2 * 8;
  return dot_bytes(stored(1 + pair / 2), look_up(kPowers, codes));
}

// From squeezed to plain.
void expand_octets(const uint8_t* squeezed, int count, uint8_t* plain);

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
