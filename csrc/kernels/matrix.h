// A weight matrix, rearranged for the matmul. It keeps the format it was stored in, unless it is of
// floats and meets rounded inputs: int16_panel.h has the panels for that.
//
// Outputs are grouped into panels of two vectors. A panel holds, for each input in turn, the
// weights of its outputs, so the matmul reads it front to back and each lane is one output.
// The panels follow each other in every plane. After the planes come the headers: for each panel and
// each group of its inputs, their scales and zeros.
#pragma once

#include <memory>
#include <vector>

#include "adapter.h"
#include "dispatch.h"
#include "int16_panel.h"
#include "pool.h"

namespace STANCHION_ISA {

constexpr int kPanelWidth = 2 * kLanes;

enum class Format { float32, float16, bfloat16, fp8, int8, int4, nvfp4, mxfp4 };

constexpr bool is_float(Format f) { return f < Format::fp8; }
// Twice an fp4 value is an integer, so it multiplies as one.
constexpr bool is_integer(Format f) { return f > Format::fp8; }
constexpr bool is_fp4(Format f) { return f > Format::int4; }
constexpr bool has_zeros(Format f) { return is_integer(f) && !is_fp4(f); }
constexpr int bits_of(Format f) {
  return f == Format::float32 ? 32 : is_float(f) ? 16 : f >= Format::int4 ? 4 : 8;
}
// Rows are padded to this many inputs, and every group is a multiple of it.
constexpr int block_of(Format f) { return is_float(f) ? 1 : is_fp4(f) ? 16 : 32; }
// Of one input's weights in a panel.
constexpr int input_bytes(Format f) { return kPanelWidth * bits_of(f) / 8; }
// Of a matrix that meets rounded inputs. A block is whole rounds of pieces, so each begins in the first plane.
constexpr int planes_of(Format f) { return !kWantsStreams || !is_integer(f) ? 1 : is_fp4(f) ? 2 : 4; }
constexpr int scale_bytes(Format f) { return is_float(f) ? 0 : is_fp4(f) ? 1 : f == Format::int4 ? 2 : 4; }
constexpr int header_bytes(Format f) { return kPanelWidth * (scale_bytes(f) + has_zeros(f)); }

// For each e2m1 code, twice its value above a zero of 12.
constexpr int kFp4Zero = 12;
constexpr ByteTable kFp4Levels = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

template <class Body>
STANCHION_INLINE void with_format(Format format, Body body) {
  with_count<8>(int(format) + 1, [&](auto n) {
    body(std::integral_constant<Format, Format(n() - 1)>{});
  });
}

// One group of a panel. Side 0 is the left vector and side 1 the right.
//
// Integers lie four inputs to a word, as dot-product instructions take them; 4-bit formats keep the
// next four in the high nibbles. A word of bfloat16s has both sides of a lane.
template <Format F, int Planes>
struct Group {
  const uint8_t* weights;
  size_t plane_bytes;
  Vec scales[2];
  Ints zeros[2];

  STANCHION_INLINE Group(const uint8_t* header, const uint8_t* first, size_t plane_bytes) : weights(first), plane_bytes(plane_bytes) {
    if (is_float(F)) return;
    STANCHION_UNROLL for (int side = 0; side < 2; side++) {
      scales[side] = read_scales(header + side * kLanes * scale_bytes(F));
      const uint8_t* stored_zeros = header + kPanelWidth * scale_bytes(F) + side * kLanes;
      zeros[side] = has_zeros(F) ? widen(load_as<Octets>(stored_zeros)) : Ints{} + kFp4Zero;
    }
  }

  static STANCHION_INLINE Vec read_scales(const uint8_t* at) {
    switch (F) {
      case Format::fp8: return load_as<Vec>(at) * 256.0f;  // for load_unscaled
      case Format::int4: return from_float16(load_as<Halves>(at));
      case Format::nvfp4: return load_unscaled(reinterpret_cast<const Float8*>(at)) * 128.0f;
      case Format::mxfp4: return Vec(widen(load_as<Octets>(at)) << 23) * 0.5f;
      default: return load_as<Vec>(at);
    }
  }

  // Where input k's weight for a lane begins, in bits from `weights` before they are dealt out.
  static constexpr size_t bit(size_t k, int side, int lane) {
    const int slot = side * kLanes + lane;
    if (F == Format::bfloat16) return (k * kLanes + lane) * 32 + side * 16;
    if (bits_of(F) == 4) return (k / 8 * kPanelWidth + slot) * 32 + k % 4 * 8 + k % 8 / 4 * 4;
    if (F == Format::int8) return (k / 4 * kPanelWidth + slot) * 32 + k % 4 * 8;
    return (k * kPanelWidth + slot) * bits_of(F);
  }

  // The levels of inputs k to k + 3, one to a byte. k is a multiple of 4.
  STANCHION_INLINE Words quad(size_t k, int side) const {
    const Words words = load_as<Words>(weights + dealt(bit(k, side, 0) / 32 * 4, Planes, plane_bytes));
    const Words codes = bits_of(F) == 4 ? words >> k % 8 & 0x0f0f0f0f : words;
    return is_fp4(F) ? look_up(kFp4Levels, codes) : codes;
  }

  STANCHION_INLINE Vec decode(size_t k, int side) const {
    const uint8_t* at = weights + k * input_bytes(F);
    if constexpr (F == Format::float32) {
      return load(reinterpret_cast<const float*>(at) + side * kLanes);
    } else if constexpr (F == Format::float16) {
      return load(reinterpret_cast<const Float16*>(at) + side * kLanes);
    } else if constexpr (F == Format::bfloat16) {
      return widen_half(load_as<Words>(at), side);
    } else if constexpr (F == Format::fp8) {
      return load_unscaled(reinterpret_cast<const Float8*>(at) + side * kLanes) * scales[side];
    } else {
      const Ints levels = Ints(quad(k / 4 * 4, side) >> k % 4 * 8 & 0xff);
      return to_float(levels - zeros[side]) * scales[side];
    }
  }
};

// Rows as stanchion.checkpoint.matrices.Slice holds them.
struct Slice {
  int rows;
  const uint8_t* values;
  const uint8_t* scales;  // floats, but for fp4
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
  bool round_inputs;  // for dot products: to 8 bits for integers, and with float weights to 16
  size_t panel_bytes = bytes_before(inputs);  // in each plane
  size_t plane_bytes = panels() * panel_bytes;
  size_t panel_header_bytes = is_int16() ? int16_header_bytes(inputs) : size_t(groups()) * header_bytes(format);
  bool outgrows_cache = false;  // with the model's other weights, so no step finds what the one before read
  void* data = nullptr;         // bytes() long and zeroed, so that spare lanes and inputs are 0
  const float* bias = nullptr;  // one per stored row, or null
  const float* factors = nullptr;  // one per stored row, for its finished sum, or null
  const int32_t* order = nullptr;  // the input that each column meets, or null
  // By slot. Copies of the matrix share them, so a recorded call sees one that is loaded later.
  std::shared_ptr<std::vector<Adapter>> adapters = std::make_shared<std::vector<Adapter>>();

  const Adapter* adapter(int slot) const {
    return size_t(slot) < adapters->size() && (*adapters)[slot].ranks ? &(*adapters)[slot] : nullptr;
  }

  int outputs_per_panel() const { return gated ? kLanes : kPanelWidth; }
  int panels() const { return ceil_div(outputs, outputs_per_panel()); }
  int stored_rows() const { return gated ? 2 * outputs : outputs; }
  int groups() const { return ceil_div(inputs, group); }
  bool is_int16() const { return is_float(format) && round_inputs; }
  bool is_squeezed() const { return is_int16() && format == Format::bfloat16 && kCanSqueeze; }
  OctetLayout octets() const { return is_squeezed() ? kSqueezed : kPlain; }
  // Float products take an input at a time, and finding each one's plane would cost more than planes gain.
  int planes() const { return is_int16() ? octets().planes : round_inputs ? planes_of(format) : 1; }
  // In each plane, of a panel that had only so many inputs.
  size_t bytes_before(int input) const {
    return is_int16() ? octets().bytes(input) : size_t(round_up(input, block_of(format))) * input_bytes(format) / planes();
  }
  // A chain of sums can pause only at a multiple of this many inputs.
  int grain() const { return std::min(inputs, is_float(format) ? kInt16Block : group); }
  size_t bytes() const { return planes() * plane_bytes + panels() * panel_header_bytes; }
  uint8_t* panel(int index) const { return static_cast<uint8_t*>(data) + index * panel_bytes; }
  uint8_t* header(int index, int of_group = 0) const {
    return panel(0) + planes() * plane_bytes + index * panel_header_bytes + size_t(of_group) * header_bytes(format);
  }

  // Rows are numbered as in a checkpoint, gates first.
  void write_rows(Pool& pool, int first, const Slice& slice) const;
  void read_row(int row, float* out) const;
};

}  // namespace STANCHION_ISA
