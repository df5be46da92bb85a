#include "int16_panel.h"

#include <array>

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
    least = std::max({least, norm / kWeightNorm, magnitude_of(weights + base, count) / 32767});
  }
  return std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000);
}

// Each level as its digits and their shift.
Words squeeze(Words levels) {
  const Ints value = Ints(levels << 16) >> 16;
  const Ints length = (Ints(to_float(value)) >> 23 & 0xff) - 126;  // in bits, without the sign
  const Ints shift = length > 8 ? 15 - length : Ints{} + 7;
  return Words(value) << Words(shift) | Words(shift);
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
    store_as(levels + 2 * k, __builtin_convertvector(is_squeezed ? squeeze(rounded) : rounded, Halves));
  }

  uint8_t* to = panel + (side * kLanes + lane) * sizeof(float);
  store_as(to, scale), to += kInt16HeaderBytes;
  for (int k = 0; k < inputs; k += kOctet) {
    auto pairs = load_as<std::array<uint32_t, 4>>(levels + 2 * k);
    if (is_squeezed) {
      pairs[0] |= (pairs[3] & 0xf000f000) >> 9;
      pairs[1] |= (pairs[3] & 0x0f000f00) >> 5;
      pairs[2] |= (pairs[3] & 0x00800080) >> 1 | (pairs[3] & kShiftBits) << 3;
    }
    for (int pair = 0; pair < 4 - is_squeezed; pair++, to += 2 * sizeof(Words)) store_as(to, pairs[pair]);
  }
}

void Int16Row::read(float* out) const {
  const float scale = load_as<float>(panel + (side * kLanes + lane) * sizeof(float));
  for (int k = 0; k < inputs; k += 2) {
    const uint8_t* octet = panel + kInt16HeaderBytes + k / kOctet * octet_bytes(is_squeezed);
    const uint32_t pair = (is_squeezed ? read_pair<true> : read_pair<false>)(octet, k % kOctet / 2, side)[lane];
    out[k] = int16_t(pair) * scale;
    if (k + 1 < inputs) out[k + 1] = int16_t(pair >> 16) * scale;
  }
}

}  // namespace STANCHION_ISA
