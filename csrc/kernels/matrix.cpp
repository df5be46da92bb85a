#include "matrix.h"

namespace STANCHION_ISA {
namespace {

struct Place {
  int panel;
  int side, lane;
};

Place locate(const Matrix& matrix, int row) {
  const int output = row % matrix.outputs;
  return {output / matrix.outputs_per_panel(),
          matrix.gated ? row / matrix.outputs : output / kLanes % 2, output % kLanes};
}

Int16Row int16_row(const Matrix& matrix, int row) {
  const Place place = locate(matrix, row);
  return {matrix.header(place.panel), matrix.panel(place.panel), matrix.plane_bytes,
          place.side, place.lane, matrix.inputs, matrix.octets()};
}

void write_int16_rows(const Matrix& matrix, int first, const Slice& slice, int begin, int end) {
  static_assert(int(CacheType::float16) == int(Format::float16) && int(CacheType::bfloat16) == int(Format::bfloat16));
  const CacheType type = CacheType(matrix.format);
  for (int row = begin; row < end; row++) {
    int16_row(matrix, first + row).write(type, slice.values + size_t(row) * matrix.inputs * size_of(type));
  }
}

template <Format F>
void write_header(uint8_t* start, Place place, const uint8_t* scale, uint8_t zero) {
  const int slot = place.side * kLanes + place.lane;
  if constexpr (F == Format::int4) store_as(start + slot * 2, to_float16(splat(load_as<float>(scale)))[0]);
  else std::memcpy(start + slot * scale_bytes(F), scale, scale_bytes(F));
  if (has_zeros(F)) start[kPanelWidth * scale_bytes(F) + slot] = zero;
}

// Writes a row's weights for inputs [begin, end), which lie in one group.
template <Format F, int Planes>
void write_weights(uint8_t* weights, size_t plane_bytes, Place place, const uint8_t* values, size_t begin, size_t end) {
  for (size_t k = begin; k < end; k++) {
    const size_t bit = Group<F, Planes>::bit(k, place.side, place.lane);
    uint8_t* to = weights + dealt(bit / 8, Planes, plane_bytes);
    if constexpr (bits_of(F) == 4) *to |= (values[k] & 15) << bit % 8;
    else std::memcpy(to, values + k * bits_of(F) / 8, bits_of(F) / 8);
  }
}

template <Format F, int Planes>
void write_some_rows(const Matrix& matrix, int first, const Slice& slice, int begin, int end) {
  constexpr int kStretch = 128;  // inputs whose part of a panel stays in the first-level cache
  constexpr size_t kValueBytes = ceil_div(bits_of(F), 8);
  for (int group = 0; group < matrix.groups(); group++) {
    const int base = group * matrix.group, size = std::min(matrix.group, matrix.inputs - base);
    const size_t before = matrix.bytes_before(base);
    for (int k = 0; k < size; k += kStretch) {
      for (int row = begin; row < end; row++) {
        const Place place = locate(matrix, first + row);
        if (!is_float(F) && k == 0) {
          const size_t at = size_t(row) * matrix.groups() + group;
          write_header<F>(matrix.header(place.panel, group), place, slice.scales + at * (is_fp4(F) ? 1 : 4), slice.zeros[at]);
        }
        const uint8_t* values = slice.values + (size_t(row) * matrix.inputs + base) * kValueBytes;
        uint8_t* weights = matrix.panel(place.panel) + before;
        write_weights<F, Planes>(weights, matrix.plane_bytes, place, values, k, std::min(size, k + kStretch));
      }
    }
  }
}

// Calls body(format, planes), with both as constants.
template <class Body>
void with_layout(const Matrix& matrix, Body body) {
  with_format(matrix.format, [&](auto format) {
    if (matrix.planes() == 1) body(format, std::integral_constant<int, 1>{});
    else body(format, std::integral_constant<int, planes_of(format())>{});
  });
}

}  // namespace

void Matrix::write_rows(Pool& pool, int first, const Slice& slice) const {
  auto* write = write_int16_rows;
  if (!is_int16()) with_layout(*this, [&](auto f, auto planes) { write = write_some_rows<f(), planes()>; });
  pool.run(ceil_div(slice.rows, kPanelWidth), [&](int task) {
    const int begin = task * kPanelWidth;
    write(*this, first, slice, begin, std::min(slice.rows, begin + kPanelWidth));
  });
}

void Matrix::read_row(int row, float* out) const {
  if (is_int16()) return int16_row(*this, row).read(out);
  const Place place = locate(*this, row);
  with_layout(*this, [&](auto f, auto planes) {
    for (int index = 0; index < groups(); index++) {
      const uint8_t* first = panel(place.panel) + bytes_before(index * group);
      const Group<f(), planes()> weights(header(place.panel, index), first, plane_bytes);
      for (int k = 0; k < std::min(group, inputs - index * group); k++) {
        *out++ = (place.side ? weights.decode(k, 1) : weights.decode(k, 0))[place.lane];
      }
    }
  });
}

}  // namespace STANCHION_ISA
