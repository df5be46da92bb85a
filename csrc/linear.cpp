#include "linear.h"

namespace STANCHION_ISA {
namespace {

// Rows of a tile: two totals each, and four registers left for weights and inputs.
constexpr int kTileRows = kRegisters == 32 ? 12 : 6;
// A tile's inputs are interleaved in blocks of this many, so one pointer reaches all its rows.
constexpr int kBlock = 16;
// How far ahead of a lone tile the weights are fetched.
constexpr size_t kPrefetchBytes = 4096;

// Splits rows into tiles of nearly equal height, since a thin last tile would waste registers.
struct Tiling {
  int rows, count;
  explicit Tiling(int rows) : rows(rows), count(ceil_div(rows, kTileRows)) {}
  int first(int tile) const { return tile * rows / count; }
  int height(int tile) const { return first(tile + 1) - first(tile); }
};

void interleave(const float* x, int height, int inputs, float* out) {
  for (int block = 0; block < inputs; block += kBlock) {
    for (int row = 0; row < height; row++) {
      for (int k = block; k < block + kBlock; k += kLanes, out += kLanes) {
        store(out, load_first(x + size_t(row) * inputs + k, inputs - k));
      }
    }
  }
}

// Weights to fetch while a tile computes: `stride` more bytes for each input.
struct Lookahead {
  const char* address;
  size_t stride;
};

template <class T, int Rows>
void multiply(const float* x, const T* weights, int inputs, Lookahead ahead, Vec (*out)[2]) {
  Vec left[Rows] = {}, right[Rows] = {};
  for (int block = 0; block < inputs; block += kBlock, x += Rows * kBlock) {
    const int count = std::min(kBlock, inputs - block);
    _Pragma("GCC unroll 1") for (int k = 0; k < count; k++, weights += kPanelWidth) {
      prefetch(ahead.address);
      if (kPanelWidth * sizeof(T) > 64) prefetch(ahead.address + 64);
      ahead.address += ahead.stride;
      Vec left_weights, right_weights;
      load_panel_row(weights, left_weights, right_weights);
      STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
        const Vec input = splat(x[row * kBlock + k]);
        left[row] = fma(input, left_weights, left[row]);
        right[row] = fma(input, right_weights, right[row]);
      }
    }
  }
  STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
    out[row][0] = left[row], out[row][1] = right[row];
  }
}

void finish(const Linear& op, int panel, int first_row, int height, const Vec (*products)[2]) {
  const int outputs = op.matrix.outputs;
  const int end = std::min(outputs, (panel + 1) * op.matrix.outputs_per_panel());
  for (int column = panel * op.matrix.outputs_per_panel(), side = 0; column < end;
       column += kLanes, side++) {
    const int count = outputs - column;
    const auto biased = [&](Vec product, int stored_row) {
      return op.bias ? product + load_first(op.bias + stored_row, count) : product;
    };
    for (int row = 0; row < height; row++) {
      const size_t at = size_t(first_row + row) * outputs + column;
      Vec value = biased(products[row][side], column);
      if (op.matrix.gated) value = silu(value) * biased(products[row][1], outputs + column);
      if (op.residual) value += load_first(op.residual + at, count);
      store_first(op.out + at, value, count);
    }
  }
}

template <class T>
void run_panel(const Linear& op, const float* tiles, Tiling tiling, int panel) {
  const int inputs = op.matrix.inputs;
  const T* weights = static_cast<const T*>(op.matrix.data) + panel * op.matrix.panel_elements();
  // Several tiles share out the fetch of the next panel, so memory works while they compute.
  constexpr int kRowBytes = kPanelWidth * sizeof(T);
  const size_t distance = tiling.count == 1 ? kPrefetchBytes : size_t(inputs) * kRowBytes;
  Lookahead ahead{reinterpret_cast<const char*>(weights) + distance,
                  size_t(ceil_div(kRowBytes, tiling.count))};
  for (int tile = 0; tile < tiling.count; tile++, ahead.address += ahead.stride * inputs) {
    const int first = tiling.first(tile), height = tiling.height(tile);
    const float* x = tiles + size_t(first) * round_up(inputs, kBlock);
    Vec products[kTileRows][2];
    with_count<kTileRows>(height, [&](auto rows) {
      multiply<T, rows()>(x, weights, inputs, ahead, products);
    });
    finish(op, panel, first, height, products);
  }
}

}  // namespace

void Linear::run(Pool& pool, Scratch& scratch, int rows) const {
  if (rows == 0) return;
  const Tiling tiling(rows);
  const size_t padded = round_up(matrix.inputs, kBlock);
  float* tiles = scratch.floats(rows * padded);
  pool.run(tiling.count, [&](int tile) {
    const size_t first = tiling.first(tile);
    interleave(x + first * matrix.inputs, tiling.height(tile), matrix.inputs,
               tiles + first * padded);
  });
  with_type(matrix.type, [&]<class T>(T) {
    pool.run(matrix.panels(), [&](int panel) { run_panel<T>(*this, tiles, tiling, panel); });
  });
}

}  // namespace STANCHION_ISA
