// Tiles that read an expanded panel, and take the first two pairs of each octet by Winograd's inner product:
//
//   x0.w0 + x1.w1 = (x0 + w1).(x1 + w0) - x0.x1 - w0.w1
//
// The last two terms are summed ahead for each block, once for a row and once for an output. So two additions
// replace one dot product, and a wide Zen can add twice as often as it can multiply. Crossing the other two pairs too
// would leave it short of adders. The sums are of integers, so they equal a plain tile's.
#pragma once

#include "tiles.h"

namespace STANCHION_ISA {

// What a block of one row's levels needs besides its crossed products.
struct __attribute__((may_alias)) RowTerms {
  // A level and a weight must sum within 16 bits, so what a level has beyond this is multiplied apart.
  static constexpr int kLargest = INT16_MAX - int(kLargestWeight), kMostExcesses = 3;
  static_assert((kMostExcesses + 1.0f) * kLargest * kLargest > (kActivationNorm + 8) * (kActivationNorm + 8));

  struct Excess {
    int32_t pair;
    uint32_t word;
  };

  uint32_t minus_sum;  // of x0.x1
  int32_t count;
  Excess excesses[kMostExcesses];

  // Takes the excesses out of these words, which are whole vectors.
  STANCHION_INLINE void take_from(float* words, int pairs) {
    const Shorts largest = Shorts{} + int16_t(kLargest);
    Ints total{};
    count = 0;
    for (int first = 0; first < pairs; first += kLanes) {
      const Shorts given = load_as<Shorts>(words + first), capped = given < largest ? given : largest;
      const Words kept = shuffle(Words(capped > -largest ? capped : -largest), Words(given),
                                 [](int lane) { return lane % 4 < 2 ? lane : kLanes + lane; });
      total = dot_pairs(kept, shuffle(kept, Words{}, [](int lane) { return lane % 4 ? kLanes : lane + 1; }), total);
      if (!any_differ(kept, Words(given))) [[likely]] continue;
      store_as(words + first, kept);
      const Words excess = Words(given - Shorts(kept));
      for (int lane = 0; lane < kLanes; lane++) {
        // A block that is not finite may have more, but its scale makes NaN of any sum.
        if (excess[lane] && count < kMostExcesses) excesses[count++] = {first + lane, excess[lane]};
      }
    }
    minus_sum = -fold(Words(total), [](auto a, auto b) { return a + b; });
  }
};

// Each block's RowTerms follow a plain tile's inputs. Minus each block's sums of w0.w1 follow the copy's octets.
struct WinogradTile {
  using Plain = Int16Tile<kSqueezed, Copy::reads>;
  static constexpr int kRows = Plain::kRows, kWords = Plain::kWords;

  static size_t floats_per_row(int inputs) {
    return Plain::floats_per_row(inputs) + round_up(ceil_div(inputs, kInt16Block) * sizeof(RowTerms) / sizeof(float), kLanes);
  }

  static size_t copy_bytes(int inputs) { return kExpanded.bytes(inputs) + ceil_div(inputs, kInt16Block) * sizeof(Sides); }

  static void pack(const float* x, const Matrix& matrix, int row, int height, float* tile) {
    const int inputs = matrix.inputs, last = (inputs - 1) / kInt16Block * height + row;
    // Spare inputs meet weights of zero, but they are added to real ones first.
    store(tile + last * kWords + (inputs - 1) % kInt16Block / (2 * kLanes) * kLanes, Vec{});
    Plain::pack(x, matrix, row, height, tile);
    RowTerms* terms = reinterpret_cast<RowTerms*>(tile + height * Plain::floats_per_row(inputs));
    for (int base = 0, at = row; base < inputs; base += kInt16Block, at += height) {
      terms[at].take_from(tile + at * kWords, ceil_div(std::min(kInt16Block, inputs - base), 2));
    }
  }

  template <int Rows>
  static STANCHION_KERNEL void multiply(const float* x, const Matrix& matrix, const Panels& given, Vec (*out)[2]) {
    Panels panels = given;
    const int skipped = panels.slab.begin / kInt16Block * Rows, inputs = panels.slab.end - panels.slab.begin;
    const float* scales = x + ceil_div(matrix.inputs, kInt16Block) * Rows * kWords + skipped;
    const RowTerms* terms = reinterpret_cast<const RowTerms*>(x + Rows * Plain::floats_per_row(matrix.inputs)) + skipped;
    const Sides *weights = reinterpret_cast<const Sides*>(panels.copy), *minus_sums = weights + round_up(inputs, kOctet) / 2;
    const size_t step = (panels.stride + 3) / 4;
    x += skipped * kWords;
    start_sums<Rows>(panels.slab, out);
    for (int rest = inputs; rest > 0; rest -= kInt16Block, x += Rows * kWords, scales += Rows, terms += Rows, minus_sums++) {
      Ints left[Rows], right[Rows];
      int has_excess = 0;
      STANCHION_UNROLL for (int i = 0; i < Rows; i++) {
        left[i] = Ints((*minus_sums)[0] + terms[i].minus_sum), right[i] = Ints((*minus_sums)[1] + terms[i].minus_sum);
        has_excess |= terms[i].count;
      }
      prefetch<1>(terms + Rows, Rows);
      const Sides* block = weights;
      const float *words = x, *end = x + ceil_div(std::min(rest, kInt16Block), 2), *later = x + Rows * kWords;
      _Pragma("GCC unroll 1") for (; words < end; words += kOctet / 2, weights += kOctet / 2, later += Rows * kOctet / 2) {
        STANCHION_UNROLL for (int line = 0; line < Rows / 4; line++) prefetch<1>(later + 16 * line);
        panels.fetch_in_order<1, kSqueezed.bytes() / 2>(step);
        const Sides w0 = weights[0], w1 = weights[1];
        STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
          const Words x0 = splat_word(words + row * kWords), x1 = splat_word(words + row * kWords + 1);
          left[row] = dot_pairs(add_halves(x0, w1[0]), add_halves(x1, w0[0]), left[row]);
          right[row] = dot_pairs(add_halves(x0, w1[1]), add_halves(x1, w0[1]), right[row]);
        }
        STANCHION_UNROLL for (int pair = 2; pair < kOctet / 2; pair++) {
          const Sides plain = weights[pair];
          STANCHION_UNROLL for (int row = 0; row < Rows; row++) add(splat_word(words + row * kWords + pair), plain, left[row], right[row]);
        }
      }
      forget_memory();
      if (has_excess) {
        STANCHION_UNROLL for (int i = 0; i < Rows; i++) {
          _Pragma("GCC unroll 1") for (int e = 0; e < terms[i].count; e++) {
            add(Words{} + terms[i].excesses[e].word, block[terms[i].excesses[e].pair], left[i], right[i]);
          }
        }
      }
      STANCHION_UNROLL for (int i = 0; i < Rows; i++) {
        out[i][0] = fma(to_float(left[i]), splat(scales[i]), out[i][0]);
        out[i][1] = fma(to_float(right[i]), splat(scales[i]), out[i][1]);
      }
    }
  }

  static STANCHION_INLINE void add(Words input, const Sides& weights, Ints& left, Ints& right) {
    left = dot_pairs(input, weights[0], left), right = dot_pairs(input, weights[1], right);
  }

  // A band's first tile is a plain one, since expanding keeps its adders busy.
  struct First : Int16Tile<kSqueezed, Copy::makes> {
    template <int Rows>
    static void multiply(const float* x, const Matrix& matrix, const Panels& panels, Vec (*out)[2]) {
      Int16Tile::multiply<Rows>(x, matrix, panels, out);
      sum_weights(reinterpret_cast<Sides*>(panels.copy), round_up(panels.slab.end - panels.slab.begin, kOctet) / 2);
    }

    static STANCHION_KERNEL void sum_weights(Sides* weights, int pairs) {
      for (int first = 0; first < pairs; first += kWords) {
        Ints left{}, right{};
        for (int pair = first; pair < std::min(pairs, first + kWords); pair += kOctet / 2) {
          left = dot_pairs(weights[pair][0], weights[pair + 1][0], left);
          right = dot_pairs(weights[pair][1], weights[pair + 1][1], right);
        }
        weights[pairs + first / kWords] = {-Words(left), -Words(right)};
      }
    }
  };
};

}  // namespace STANCHION_ISA
