// The inner loops of the matmul: some rows of inputs times one panel of weights.
//
// Each kind rearranges a tile's inputs once, with `pack`, and then multiplies it by every panel.
// An output is one chain in input order, so the tile's height cannot change it.
#pragma once

#include "matrix.h"
#include "squeeze.h"

namespace STANCHION_ISA {

// Weights to fetch while a tile computes: `stride` more bytes for each 32 inputs.
struct Lookahead {
  const uint8_t* address;
  size_t stride;
};

// Float inputs, in blocks of 16 a row so that one pointer reaches all the tile's rows.
template <Format F>
struct FloatTile {
  // Two totals a row, and four registers left for weights and inputs.
  static constexpr int kRows = kRegisters == 32 ? 12 : 6;
  static constexpr int kBlock = 16;

  static size_t floats_per_row(int inputs) { return round_up(inputs, kBlock); }

  static void pack(const float* x, int inputs, int row, int height, float* tile) {
    for (int k = 0; k < round_up(inputs, kBlock); k += kLanes) {
      float* to = tile + (k / kBlock * height + row) * kBlock + k % kBlock;
      store(to, load_first(x + k, inputs - k));
    }
  }

  template <int Rows>
  static STANCHION_KERNEL void multiply(const float* x, const Matrix& matrix, const uint8_t* panel,
                                        Lookahead ahead, Vec (*out)[2]) {
    Vec left[Rows] = {}, right[Rows] = {};
    const size_t step = (ahead.stride + 31) / 32;
    for (int base = 0; base < matrix.inputs; base += matrix.group, panel += matrix.group_bytes()) {
      const Group<F> group(panel);
      const size_t size = std::min(matrix.group, matrix.inputs - base);
      for (size_t block = 0; block < size; block += kBlock, x += (Rows - 1) * kBlock) {
        const size_t end = std::min(block + kBlock, size);
        _Pragma("GCC unroll 1") for (size_t k = block; k < end; k++, x++, ahead.address += step) {
          prefetch(ahead.address);
          if (input_bytes(F) > 64) prefetch(ahead.address + 64);
          const Vec left_weights = group.decode(k, 0), right_weights = group.decode(k, 1);
          STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
            const Vec input = splat(x[row * kBlock]);
            left[row] = fma(input, left_weights, left[row]);
            right[row] = fma(input, right_weights, right[row]);
          }
        }
      }
    }
    STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
      out[row][0] = left[row], out[row][1] = right[row];
    }
  }
};

// The same chains over a squeezed panel, which is expanded in registers.
struct SqueezedTile : FloatTile<Format::bfloat16> {
  template <int Rows>
  static STANCHION_KERNEL void multiply(const float* tile, const Matrix& matrix,
                                        const uint8_t* panel, Lookahead ahead, Vec (*out)[2]) {
    Vec left[Rows] = {}, right[Rows] = {};
    SqueezedReader reader(panel, matrix.inputs);
    const size_t step = (ahead.stride + 31) / 32;
    for (size_t k = 0, inputs = matrix.inputs; k < inputs; k += Quad::kInputs) {
      const float* x = tile + k + k / kBlock * kBlock * (Rows - 1);
      const Quad quad = reader.next();
      STANCHION_UNROLL for (int i = 0; i < Quad::kInputs; i++, ahead.address += step) {
        prefetch(ahead.address);
        const Vec left_weights = widen_pair(quad.inputs[i], 0);
        const Vec right_weights = widen_pair(quad.inputs[i], 1);
        STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
          const Vec input = splat(x[row * kBlock + i]);
          left[row] = fma(input, left_weights, left[row]);
          right[row] = fma(input, right_weights, right[row]);
        }
      }
    }
    STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
      out[row][0] = left[row], out[row][1] = right[row];
    }
  }
};

// Inputs rounded to 8 bits, with a scale for each 32. A block's products are summed exactly.
template <Format F>
struct IntegerTile {
  static constexpr int kRows = kRegisters == 32 ? 6 : 3;

  struct Block {
    int8_t levels[kIntegerBlock];
    float scale;
    int32_t minus_sum;
  };

  static size_t floats_per_row(int inputs) {
    return ceil_div(inputs, kIntegerBlock) * sizeof(Block) / sizeof(float);
  }

  static void pack(const float* x, int inputs, int row, int height, float* tile) {
    for (int base = 0; base < inputs; base += kIntegerBlock) {
      Block block = round_block(x + base, inputs - base);
      store_as(reinterpret_cast<Block*>(tile) + base / kIntegerBlock * height + row, block);
    }
  }

  static STANCHION_INLINE Block round_block(const float* x, int count) {
    constexpr int kVectors = kIntegerBlock / kLanes;
    // As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
    Vec values[kVectors];
    Ints largest{}, total{};
    STANCHION_UNROLL for (int v = 0; v < kVectors; v++) {
      values[v] = load_first(x + v * kLanes, count - v * kLanes);
      const Ints magnitude = Ints(values[v]) & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
    const float peak = std::bit_cast<float>(fold(largest, [](auto a, auto b) { return a > b ? a : b; }));
    const float inverse = peak > 1e-30f ? 127 / peak : 0;
    Block block;
    STANCHION_UNROLL for (int v = 0; v < kVectors; v++) {
      const Vec shift = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
      const Ints levels = Ints(Words(fma(values[v], splat(inverse), shift)) << 24) >> 24;
      store_as(block.levels + v * kLanes, __builtin_convertvector(levels, Octets));
      total += levels;
    }
    block.scale = peak / 127;
    block.minus_sum = -fold(total, [](auto a, auto b) { return a + b; });
    return block;
  }

  template <int Rows>
  static STANCHION_KERNEL void multiply(const float* tile, const Matrix& matrix,
                                        const uint8_t* panel, Lookahead ahead, Vec (*out)[2]) {
    const uint8_t* x = reinterpret_cast<const uint8_t*>(tile);
    Vec totals[Rows][2] = {};
    for (int base = 0; base < matrix.inputs; base += matrix.group, panel += matrix.group_bytes()) {
      Group<F> group(panel);
      for (int left = std::min(matrix.group, matrix.inputs - base); left > 0; left -= kIntegerBlock) {
        for (size_t line = 0; line < ahead.stride; line += 64) prefetch(ahead.address + line);
        ahead.address += ahead.stride;
        add_block<Rows>(x, group, totals);
        x += Rows * sizeof(Block);
        group.weights += kIntegerBlock * input_bytes(F);
      }
    }
    STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
      out[row][0] = totals[row][0], out[row][1] = totals[row][1];
    }
  }

  template <int Rows>
  static STANCHION_INLINE void add_block(const uint8_t* x, const Group<F>& group, Vec (*totals)[2]) {
    const auto word = [&](int row, size_t offset) {
      return load_as<int32_t>(x + row * sizeof(Block) + offset);
    };
    Dot<bits_of(F)> dots[Rows][2];
    STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
      dots[i / 2][i % 2].start(group.zeros[i % 2], word(i / 2, offsetof(Block, minus_sum)));
    }
    STANCHION_UNROLL for (int k = 0; k < kIntegerBlock; k += 4) {
      const Words weights[2] = {group.quad(k, 0), group.quad(k, 1)};
      STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
        dots[i / 2][i % 2].add(weights[i % 2], word(i / 2, k));
      }
    }
    STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
      const int row = i / 2, side = i % 2;
      const Ints sum = dots[row][side].total(group.zeros[side], word(row, offsetof(Block, minus_sum)));
      const float scale = std::bit_cast<float>(word(row, offsetof(Block, scale)));
      totals[row][side] = fma(to_float(sum), group.scales[side] * scale, totals[row][side]);
    }
  }
};

}  // namespace STANCHION_ISA
