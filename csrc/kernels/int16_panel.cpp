#include "int16_panel.h"

#include "scratch.h"

namespace STANCHION_ISA {
namespace {

// The least power of two that brings each weight and each block's norm within bounds.
float choose_scale(const float* weights, int inputs) {
  float least = 0;
  for (int base = 0; base < inputs; base += kInt16Block) {
    const int count = std::min(kInt16Block, inputs - base);
    const float norm = norm_of(weights + base, count);
    if (!std::isfinite(norm)) return norm;
    least = std::max({least, norm / kWeightNorm, magnitude_of(weights + base, count) / kLargestWeight});
  }
  return std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000);
}

// Each level as a byte of digits, and above it the code of its power.
Words squeeze(Words levels) {
  const Ints value = Ints(levels << 16) >> 16, magnitude = value < 0 ? -value : value;
  const Ints length = (Ints(to_float(magnitude)) >> 23) - 126;  // in bits
  const Ints shift = length > 8 ? length - 8 : Ints{};
  return Words(magnitude >> shift | (shift | ((value < 0) & 8)) << 8);
}

// One output's part of an octet's six vectors.
std::array<uint32_t, 6> squeezed_vectors(std::array<uint32_t, 4> pairs) {
  const auto codes = [&](int pair) { return (pairs[pair] >> 8 & 0x000f000f) | (pairs[pair + 1] >> 4 & 0x00f000f0); };
  return {codes(0), codes(2), pairs[0], pairs[1], pairs[2], pairs[3]};
}

// A squeezed pair, as a plain octet holds it.
Sides parted(Sides summed) { return {summed[0], Words(Shorts(summed[1]) - Shorts(summed[0]))}; }

// The sum of w0.w1 over a block, as winograd.h has it.
uint32_t winograd_term(const float* weights, int count, float factor) {
  int16_t levels[kInt16Block] = {};
  store_levels(weights, count, factor, levels);
  Ints total{};
  for (int k = 0; k < count; k += 2 * kLanes) total = dot_neighbours(load_as<Words>(levels + k), total);
  return wrapping_sum(total);
}

}  // namespace

void Int16Row::write(CacheType type, const void* weights) const {
  thread_local Scratch scratch;
  const int padded = round_up(inputs, kLogicalLanes);
  float* floats = scratch.floats(3 * padded);
  uint8_t* levels = reinterpret_cast<uint8_t*>(floats + padded);
  void* stored = std::memset(floats + 2 * padded, 0, padded * size_of(type));
  std::memcpy(stored, weights, inputs * size_of(type));
  with_type(type, [&]<class T>(T) {
    for (int k = 0; k < padded; k += kLanes) store(floats + k, load(static_cast<const T*>(stored) + k));
  });
  const float scale = choose_scale(floats, inputs);
  for (int k = 0; k < padded; k += kLanes) {
    const Words rounded = levels_of(load(floats + k), 1 / scale);
    store_as(levels + 2 * k, __builtin_convertvector(layout.is_squeezed ? squeeze(rounded) : rounded, Halves));
  }

  store_as(header + (side * kLanes + lane) * sizeof(float), scale);
  for (int k = 0; is_wide_zen() && side == 0 && k < inputs; k += kInt16Block) {
    const uint32_t term = winograd_term(floats + k, std::min(kInt16Block, inputs - k), 1 / scale);
    store_as(header + int16_header_bytes(k) + lane * sizeof term, term);
  }
  uint8_t* octet = panel + lane * sizeof(float);
  for (int k = 0; k < inputs; k += kOctet, octet += layout.bytes()) {
    const auto pairs = load_as<std::array<uint32_t, 4>>(levels + 2 * k);
    if (!layout.is_squeezed) {
      for (int pair = 0; pair < 4; pair++) store_as(octet + layout.offset(2 * pair + side, plane_bytes), pairs[pair]);
      continue;
    }
    // Another thread may be writing the other side's bytes, which lie between these.
    for (int vector = 0; const uint32_t low_bytes : squeezed_vectors(pairs)) {
      uint8_t* to = octet + layout.offset(vector++, plane_bytes) + side;
      to[0] = uint8_t(low_bytes), to[2] = uint8_t(low_bytes >> 16);
    }
  }
}

void Int16Row::read(float* out) const {
  const float scale = load_as<float>(header + (side * kLanes + lane) * sizeof(float));
  for (int k = 0; k < inputs; k += 2) {
    const uint8_t* octet = panel + k / kOctet * layout.bytes();
    const int at = k % kOctet / 2;
    const Sides sides = layout.is_squeezed ? parted(read_pair<kSqueezed>(octet, plane_bytes, at))
                                           : read_pair<kPlain>(octet, plane_bytes, at);
    const uint32_t pair = sides[side][lane];
    out[k] = int16_t(pair) * scale;
    if (k + 1 < inputs) out[k + 1] = int16_t(pair >> 16) * scale;
  }
}

}  // namespace STANCHION_ISA
