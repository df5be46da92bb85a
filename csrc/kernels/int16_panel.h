// A panel of float weights that are held as 16-bit integers, in octets of eight inputs. Its header has
// a scale for each output and then, where winograd.h needs them, the left side's terms for each block.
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

#include "cores.h"
#include "dispatch.h"
#include "int16.h"
#include "planes.h"

namespace STANCHION_ISA {

constexpr int kOctet = 8;
constexpr int kInt16Block = 256;  // inputs whose products are summed exactly

using Int16Header = std::array<Vec, 2>;  // each side's scales

// Of a panel that had only so many inputs, and so also where the next block's terms begin.
inline size_t int16_header_bytes(int inputs) { return sizeof(Int16Header) + is_wide_zen() * ceil_div(inputs, kInt16Block) * sizeof(Words); }

// Adds the dot product of each even word and the next, in some lane.
STANCHION_INLINE Ints dot_neighbours(Words words, Ints total) {
  return dot_pairs(words, shuffle(words, Words{}, [](int lane) { return lane % 2 ? kLanes : lane + 1; }), total);
}

STANCHION_INLINE uint32_t wrapping_sum(Ints lanes) { return fold(Words(lanes), [](auto a, auto b) { return a + b; }); }

constexpr bool kCanSqueeze = kLanes >= 8;  // the narrower builds have no instruction for dot_bytes

// How octets lie in memory: each two vectors are a piece, and go to the next plane.
struct OctetLayout {
  bool is_squeezed;
  int planes = kWantsStreams ? pieces() : 1;

  constexpr int pieces() const { return is_squeezed ? 3 : 4; }
  // In each plane.
  constexpr size_t bytes(int inputs = kOctet) const { return ceil_div(inputs, kOctet) * (pieces() / planes) * kPieceBytes; }
  constexpr size_t offset(int vector, size_t plane_bytes) const { return dealt(vector * sizeof(Words), planes, plane_bytes); }
};

constexpr OctetLayout kPlain{false}, kSqueezed{kCanSqueeze};  // alike in a build that cannot squeeze
constexpr OctetLayout kExpanded{false, 1};  // a squeezed panel's pairs as they are read, which stay in the cache

// Signed bytes, by code.
constexpr ByteTable kPowers = {1, 2, 4, 8, 16, 32, 64, 0, 0xff, 0xfe, 0xfc, 0xf8, 0xf0, 0xe0, 0xc0, 0};
// Two levels sum within 16 bits. Every stored type has this limit, so that squeezing changes no bit.
constexpr float kLargestWeight = 255 * 64;

using Sides = std::array<Words, 2>;

// A squeezed pair comes as its left side and the sum of both, which is cheaper than parting them.
template <OctetLayout Layout>
STANCHION_INLINE Sides read_pair(const uint8_t* octet, size_t plane_bytes, int pair) {
  const auto stored = [&](int vector) { return load_as<Words>(octet + Layout.offset(vector, plane_bytes)); };
  if (!Layout.is_squeezed) return {stored(2 * pair), stored(2 * pair + 1)};
  const Words digits = stored(2 + pair), powers = look_up(kPowers, stored(pair / 2) >> pair % 2 * 4 & 0x0f0f0f0f);
  return {dot_bytes(digits & 0x00ff00ff, powers), dot_bytes(digits, powers)};
}

// One output's weights in a panel.
struct Int16Row {
  uint8_t *header, *panel;
  size_t plane_bytes;
  int side, lane;
  int inputs;
  OctetLayout layout;

  void write(CacheType type, const void* weights) const;
  void read(float* out) const;
};

}  // namespace STANCHION_ISA
