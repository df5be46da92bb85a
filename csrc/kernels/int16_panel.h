// A panel of float weights that are held as 16-bit integers:
//
//   a scale for each output (2 vectors) | octets of eight inputs
//
// An octet has four pairs of inputs, and a pair has a left and a right vector of words. Spare
// inputs have weights of zero, so they may meet anything.
//
// A scale is a power of two, so a bfloat16 weight keeps its eight significant bits, or is so small
// that it has fewer. Such a level is squeezed into 12 bits without loss: nine at the top of its
// half-word, and three at the bottom that say how far to shift them down. The bits between carry a
// third of the fourth pair. Decoding is bound by memory, so a quarter fewer bytes is a quarter less time.
#pragma once

#include "dispatch.h"
#include "int16.h"

namespace STANCHION_ISA {

constexpr int kOctet = 8;
constexpr int kInt16Block = 256;  // inputs whose products are summed exactly
constexpr size_t kInt16HeaderBytes = 2 * sizeof(Vec);

constexpr size_t octet_bytes(bool is_squeezed) { return (is_squeezed ? 6 : 8) * sizeof(Words); }

constexpr size_t int16_panel_bytes(int inputs, bool is_squeezed) {
  return kInt16HeaderBytes + ceil_div(inputs, kOctet) * octet_bytes(is_squeezed);
}

STANCHION_INLINE Vec read_scales(const uint8_t* panel, int side) { return load_as<Vec>(panel + side * sizeof(Vec)); }

constexpr uint32_t kDigitBits = 0xff80ff80, kShiftBits = 0x00070007;

template <bool IsSqueezed>
STANCHION_INLINE Words read_pair(const uint8_t* octet, int pair, int side) {
  const auto stored = [&](int index) { return load_as<Words>(octet + (2 * index + side) * sizeof(Words)); };
  if (!IsSqueezed) return stored(pair);
  if (pair < 3) return shift_halves_down(stored(pair) & kDigitBits, stored(pair) & kShiftBits);
  const auto merge = [](Words high, Words low, uint32_t high_bits) { return low ^ ((low ^ high) & high_bits); };
  const Words digits = merge(merge(stored(0) << 9, stored(1) << 5, 0xf000f000), stored(2) << 1, 0xff00ff00);
  return shift_halves_down(digits & kDigitBits, stored(2) >> 3 & kShiftBits);
}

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
