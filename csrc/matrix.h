// A weight matrix, rearranged for the matmul and kept in the type it was stored in.
//
// Outputs are grouped into panels of two vectors. A panel holds, for each input in turn, the
// weights of its outputs, so the matmul reads it front to back and each lane is one output.
#pragma once

#include "dispatch.h"
#include "numerics.h"
#include "pool.h"

namespace STANCHION_ISA {

constexpr int kPanelWidth = 2 * kLanes;

// Where a weight lies among the kPanelWidth that a panel holds for one input. Two bfloat16s
// share a word, so that a shift and a mask widen them.
template <class T>
constexpr int panel_slot(int side, int lane) {
  return std::is_same_v<T, BFloat16> ? 2 * lane + side : side * kLanes + lane;
}

template <class T>
STANCHION_INLINE void load_panel_row(const T* row, Vec& left, Vec& right) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Words pairs = load_as<Words>(row);
    left = Vec(pairs << 16), right = Vec(pairs & 0xffff0000);
  } else {
    left = load(row), right = load(row + kLanes);
  }
}

struct Matrix {
  FloatType type;
  int outputs;
  int inputs;
  // A gated matrix has two weights per output: gates in a panel's left vector, and what they
  // multiply in its right.
  bool gated;
  void* data = nullptr;  // bytes() long and zeroed, so that the last panel's spare lanes are 0

  int outputs_per_panel() const { return gated ? kLanes : kPanelWidth; }
  int panels() const { return ceil_div(outputs, outputs_per_panel()); }
  int stored_rows() const { return gated ? 2 * outputs : outputs; }
  size_t panel_elements() const { return size_t(inputs) * kPanelWidth; }
  size_t bytes() const { return panels() * panel_elements() * size_of(type); }

  // The index of a row's first weight; the others follow kPanelWidth apart. Rows are numbered
  // as in a checkpoint, gates first.
  template <class T>
  size_t locate(int row) const {
    const int output = row % outputs;
    const int side = gated ? row / outputs : output / kLanes % 2;
    return output / outputs_per_panel() * panel_elements() + panel_slot<T>(side, output % kLanes);
  }

  // Copies in `count` consecutive rows, each of `inputs` weights.
  void write_rows(Pool& pool, int first, int count, const void* rows) const;

  void read_row(int row, float* out) const;
};

}  // namespace STANCHION_ISA
