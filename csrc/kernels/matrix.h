// A weight matrix, rearranged for the matmul and kept in the format it was stored in.
//
// Outputs are grouped into panels of two vectors. A panel holds, for each input in turn, the
// weights of its outputs, so the matmul reads it front to back and each lane is one output.
// In a quantised panel, each group of inputs comes after its scales and zeros.
#pragma once

#include <vector>

#include "dispatch.h"
#include "numerics.h"
#include "pool.h"

namespace STANCHION_ISA {

constexpr int kPanelWidth = 2 * kLanes;
// Quantised rows are padded to this many inputs, and every group is a multiple of it.
constexpr int kIntegerBlock = 32;

enum class Format { float32, float16, bfloat16, fp8, int8, int4 };

constexpr bool is_float(Format f) { return f < Format::fp8; }
constexpr bool is_integer(Format f) { return f > Format::fp8; }
constexpr int bits_of(Format f) {
  return f == Format::float32 ? 32 : is_float(f) ? 16 : f == Format::int4 ? 4 : 8;
}
// Of one input's weights in a panel.
constexpr int input_bytes(Format f) { return kPanelWidth * bits_of(f) / 8; }
constexpr int scale_bytes(Format f) { return is_float(f) ? 0 : f == Format::int4 ? 2 : 4; }
constexpr int header_bytes(Format f) { return kPanelWidth * (scale_bytes(f) + is_integer(f)); }

template <class Body>
STANCHION_INLINE void with_format(Format format, Body body) {
  with_count<6>(int(format) + 1, [&](auto n) {
    body(std::integral_constant<Format, Format(n() - 1)>{});
  });
}

// Two bfloat16s share a word, so that a shift and a mask widen them.
STANCHION_INLINE Vec widen_pair(Words pair, int side) {
  return Vec(side ? pair & 0xffff0000 : pair << 16);
}

// One group of a panel. Side 0 is the left vector and side 1 the right.
//
// Integers lie four inputs to a word, as dot-product instructions take them; int4 keeps the next
// four in the high nibbles.
template <Format F>
struct Group {
  const uint8_t* weights;
  Vec scales[2];
  Ints zeros[2];

  STANCHION_INLINE explicit Group(const uint8_t* start) : weights(start + header_bytes(F)) {
    using Scale = std::conditional_t<F == Format::int4, Float16, float>;
    if (is_float(F)) return;
    STANCHION_UNROLL for (int side = 0; side < 2; side++) {
      scales[side] = load(reinterpret_cast<const Scale*>(start) + side * kLanes);
      if (F == Format::fp8) scales[side] *= 256;  // its bits are read as a float16's
      const uint8_t* stored_zeros = start + kPanelWidth * sizeof(Scale) + side * kLanes;
      if (is_integer(F)) zeros[side] = widen(load_as<Octets>(stored_zeros));
    }
  }

  // Where input k's weight for a lane begins, in bits from `weights`.
  static constexpr size_t bit(size_t k, int side, int lane) {
    const int slot = F == Format::bfloat16 ? 2 * lane + side : side * kLanes + lane;
    if (F == Format::int4) return (k / 8 * kPanelWidth + slot) * 32 + k % 4 * 8 + k % 8 / 4 * 4;
    if (F == Format::int8) return (k / 4 * kPanelWidth + slot) * 32 + k % 4 * 8;
    return (k * kPanelWidth + slot) * bits_of(F);
  }

  // The levels of inputs k to k + 3, one to a byte. k is a multiple of 4.
  STANCHION_INLINE Words quad(size_t k, int side) const {
    const Words words = load_as<Words>(weights + bit(k, side, 0) / 32 * 4);
    return F == Format::int4 ? words >> k % 8 & 0x0f0f0f0f : words;
  }

  STANCHION_INLINE Vec decode(size_t k, int side) const {
    const uint8_t* at = weights + k * input_bytes(F);
    if constexpr (F == Format::float32) {
      return load(reinterpret_cast<const float*>(at) + side * kLanes);
    } else if constexpr (F == Format::float16) {
      return load(reinterpret_cast<const Float16*>(at) + side * kLanes);
    } else if constexpr (F == Format::bfloat16) {
      return widen_pair(load_as<Words>(at), side);
    } else if constexpr (F == Format::fp8) {
      // Adding the sign bit to itself moves it up one place, past float16's wider exponent.
      const Halves shifted = widen_to_halves(load_as<Octets>(at + side * kLanes)) << 7;
      return from_float16(shifted + (shifted & 0x4000)) * scales[side];
    } else {
      const Ints levels = Ints(quad(k / 4 * 4, side) >> k % 4 * 8 & 0xff);
      return to_float(levels - zeros[side]) * scales[side];
    }
  }
};

// Rows as stanchion.ops.formats.Slice holds them.
struct Slice {
  int rows;
  const uint8_t* values;
  const float* scales;
  const uint8_t* zeros;
};

struct Matrix {
  Format format;
  int outputs;
  int inputs;
  // A gated matrix has two weights per output: gates in a panel's left vector, and what they
  // multiply in its right.
  bool gated;
  int group;          // inputs that share a scale; all of them in a float format
  bool round_inputs;  // to 8 bits, for integer dot products
  void* data = nullptr;         // bytes() long and zeroed, so that spare lanes and inputs are 0
  const float* bias = nullptr;  // one per stored row, or null
  std::vector<size_t> starts = {};  // after `squeeze`: of each panel, and then the end

  int outputs_per_panel() const { return gated ? kLanes : kPanelWidth; }
  int panels() const { return ceil_div(outputs, outputs_per_panel()); }
  int stored_rows() const { return gated ? 2 * outputs : outputs; }
  int groups() const { return ceil_div(inputs, group); }
  size_t group_bytes() const { return header_bytes(format) + size_t(group) * input_bytes(format); }
  size_t panel_bytes() const {
    const size_t padded = is_float(format) ? inputs : round_up(inputs, kIntegerBlock);
    return size_t(groups()) * header_bytes(format) + padded * input_bytes(format);
  }
  size_t start(int index) const { return starts.empty() ? index * panel_bytes() : starts[index]; }
  size_t bytes() const { return start(panels()); }
  uint8_t* panel(int index) const { return static_cast<uint8_t*>(data) + start(index); }
  size_t held_bytes(int index) const { return start(index + 1) - start(index); }
  bool is_squeezed(int index) const { return held_bytes(index) < panel_bytes(); }
  // A squeezed panel is copied out, to memory that this thread's next call reuses.
  const uint8_t* plain_panel(int index) const;

  // Rows are numbered as in a checkpoint, gates first.
  void write_rows(Pool& pool, int first, const Slice& slice) const;
  void read_row(int row, float* out) const;
  // Once all rows are written: shrinks the matrix in place, as far as its values allow.
  void squeeze();
};

}  // namespace STANCHION_ISA
