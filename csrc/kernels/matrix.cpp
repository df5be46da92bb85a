#include "matrix.h"

#include "scratch.h"
#include "squeeze.h"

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

template <Format F>
void write_header(uint8_t* start, Place place, float scale, uint8_t zero) {
  const int slot = place.side * kLanes + place.lane;
  if constexpr (F == Format::int4) store_as(start + slot * 2, to_float16(splat(scale))[0]);
  else store_as(start + slot * 4, scale);
  if (is_integer(F)) start[kPanelWidth * scale_bytes(F) + slot] = zero;
}

// Writes a row's weights for inputs [begin, end), which lie in one group.
template <Format F>
void write_weights(uint8_t* weights, Place place, const uint8_t* values, size_t begin, size_t end) {
  for (size_t k = begin; k < end; k++) {
    const size_t bit = Group<F>::bit(k, place.side, place.lane);
    if constexpr (F == Format::int4) weights[bit / 8] |= (values[k] & 15) << bit % 8;
    else std::memcpy(weights + bit / 8, values + k * bits_of(F) / 8, bits_of(F) / 8);
  }
}

template <Format F>
void write_some_rows(const Matrix& matrix, int first, const Slice& slice, int begin, int end) {
  constexpr int kStretch = 128;  // inputs whose part of a panel stays in the first-level cache
  constexpr size_t kValueBytes = ceil_div(bits_of(F), 8);
  for (int group = 0; group < matrix.groups(); group++) {
    const int base = group * matrix.group, size = std::min(matrix.group, matrix.inputs - base);
    for (int k = 0; k < size; k += kStretch) {
      for (int row = begin; row < end; row++) {
        const Place place = locate(matrix, first + row);
        uint8_t* start = matrix.panel(place.panel) + group * matrix.group_bytes();
        if (!is_float(F) && k == 0) {
          const size_t at = size_t(row) * matrix.groups() + group;
          write_header<F>(start, place, slice.scales[at], slice.zeros[at]);
        }
        const uint8_t* values = slice.values + (size_t(row) * matrix.inputs + base) * kValueBytes;
        write_weights<F>(start + header_bytes(F), place, values, k, std::min(size, k + kStretch));
      }
    }
  }
}

}  // namespace

void Matrix::write_rows(Pool& pool, int first, const Slice& slice) const {
  with_format(format, [&](auto f) {
    pool.run(ceil_div(slice.rows, kPanelWidth), [&](int task) {
      const int begin = task * kPanelWidth;
      write_some_rows<f()>(*this, first, slice, begin, std::min(slice.rows, begin + kPanelWidth));
    });
  });
}

void Matrix::read_row(int row, float* out) const {
  const Place place = locate(*this, row);
  const uint8_t* panel = plain_panel(place.panel);
  with_format(format, [&](auto f) {
    for (int index = 0; index < groups(); index++) {
      const Group<f()> weights(panel + index * group_bytes());
      for (int k = 0; k < std::min(group, inputs - index * group); k++) {
        *out++ = (place.side ? weights.decode(k, 1) : weights.decode(k, 0))[place.lane];
      }
    }
  });
}

void Matrix::squeeze() {
  const bool has_quads = format == Format::bfloat16 && inputs % Quad::kInputs == 0;
  if (!kSqueezingPays || !has_quads || !starts.empty()) return;
  std::vector<uint8_t> squeezed(squeezed_header_bytes(inputs) + panel_bytes());
  std::vector<size_t> moved{0};
  for (int index = 0; index < panels(); index++) {
    const size_t bytes = squeeze_panel(panel(index), inputs, squeezed.data());
    const size_t kept = std::min(bytes, panel_bytes());
    std::memmove(panel(0) + moved.back(), kept < panel_bytes() ? squeezed.data() : panel(index), kept);
    moved.push_back(moved.back() + kept);
  }
  starts = std::move(moved);
}

const uint8_t* Matrix::plain_panel(int index) const {
  if (!is_squeezed(index)) return panel(index);
  thread_local Scratch scratch;
  uint8_t* plain = reinterpret_cast<uint8_t*>(scratch.floats(panel_bytes() / sizeof(float)));
  unsqueeze_panel(panel(index), inputs, plain);
  return plain;
}

}  // namespace STANCHION_ISA
