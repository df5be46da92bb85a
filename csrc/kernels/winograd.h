// Tiles that take a panel's left side by Winograd's inner product, two pairs of inputs at a time:
//
//   x0.w0 + x1.w1 = (x0 + w1).(x1 + w0) - x0.x1 - w0.w1
//
// The last two terms are summed ahead for each block: a row's when it is packed, and an output's when the model loads.
// So two additions replace one dot product, and a wide Zen can add twice as often as it can multiply. Crossing the right
// side too would leave it short of adders. The sums are of integers, so they equal a plain tile's.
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
      const Words kept = Words(capped > -largest ? capped : -largest);
      total = dot_neighbours(kept, total);
      if (!any_differ(kept, Words(given))) [[likely]] continue;
      store_as(words + first, kept);
      const Words excess = Words(given - Shorts(kept));
      for (int lane = 0; lane < kLanes; lane++) {
        // A block that is not finite may have more, but its scale makes NaN of any sum.
        if (excess[lane] && count < kMostExcesses) excesses[count++] = {first + lane, excess[lane]};
      }
    }
    minus_sum = -wrapping_sum(total);
  }
};

// Each block's RowTerms follow a plain tile's inputs.
template <OctetLayout Stored, Copy Use = Copy::none>
struct WinogradTile : Int16Tile<Stored, Use> {
  using Plain = Int16Tile<Stored, Use>;
  using Plain::kRead, Plain::kWords;
  static constexpr size_t kMostFetched = Stored.bytes() / 2;  // for an octet, since these tiles are never alone in a band

  static size_t floats_per_row(int inputs) {
    return Plain::floats_per_row(inputs) + round_up(ceil_div(inputs, kInt16Block) * sizeof(RowTerms) / sizeof(float), kLanes);
  }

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
    const int skipped = panels.slab.begin / kInt16Block * Rows;
    const float* scales = x + ceil_div(matrix.inputs, kInt16Block) * Rows * kWords + skipped;
    const RowTerms* terms = reinterpret_cast<const RowTerms*>(x + Rows * Plain::floats_per_row(matrix.inputs)) + skipped;
    const uint8_t* weight_terms = panels.header + int16_header_bytes(panels.slab.begin);
    const uint8_t* octet = Use == Copy::reads ? panels.copy : panels.start;
    const size_t step = (panels.stride + 3) / 4;
    x += skipped * kWords;
    start_sums<Rows>(panels.slab, out);
    for (int rest = panels.slab.end - panels.slab.begin; rest > 0; rest -= kInt16Block) {
      Ints left[Rows], right[Rows] = {};
      int has_excess = 0;
      STANCHION_UNROLL for (int i = 0; i < Rows; i++) left[i] = Ints(Words{} + terms[i].minus_sum), has_excess |= terms[i].count;
      prefetch<1>(terms + Rows, Rows), prefetch<1>(weight_terms);
      const uint8_t* block = octet;
      const float *words = x, *end = x + ceil_div(std::min(rest, kInt16Block), 2), *later = x + Rows * kWords;
      _Pragma("GCC unroll 1") for (; words < end; words += kOctet / 2, octet += kRead.bytes(), later += Rows * kOctet / 2) {
        STANCHION_UNROLL for (int line = 0; line < Rows / 4; line++) prefetch<1>(later + 16 * line);
        if (panels.skips_cache) panels.fetch_in_order<Stored.planes, kMostFetched, kNoLevel>(step);
        else panels.fetch_in_order<Stored.planes, kMostFetched>(step);
        STANCHION_UNROLL for (int pair = 0; pair < kOctet / 2; pair += 2) {
          const Sides w0 = read_pair<kRead>(octet, panels.apart, pair), w1 = read_pair<kRead>(octet, panels.apart, pair + 1);
          if (Use == Copy::makes) panels.append_to_copy(w0), panels.append_to_copy(w1);
          STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
            const Words x0 = splat_word(words + row * kWords + pair), x1 = splat_word(words + row * kWords + pair + 1);
            right[row] = dot_pairs(x1, w1[1], dot_pairs(x0, w0[1], right[row]));
            left[row] = dot_pairs(add_halves(x0, w1[0]), add_halves(x1, w0[0]), left[row]);
          }
        }
      }
      forget_memory();
      if (has_excess) add_excesses<Rows>(terms, block, panels.apart, left, right);
      STANCHION_UNROLL for (int i = 0; i < Rows; i++) left[i] = Ints(Words(left[i]) - load_as<Words>(weight_terms));
      Plain::template add_block<Rows>(left, right, scales, out);
      x += Rows * kWords, scales += Rows, terms += Rows, weight_terms += sizeof(Words);
    }
  }

  template <int Rows>
  static STANCHION_INLINE void add_excesses(const RowTerms* terms, const uint8_t* block, size_t apart, Ints* left, Ints* right) {
    STANCHION_UNROLL for (int i = 0; i < Rows; i++) {
      _Pragma("GCC unroll 1") for (int e = 0; e < terms[i].count; e++) {
        const auto [pair, word] = terms[i].excesses[e];
        const Sides weights = read_pair<kRead>(block + pair / 4 * kRead.bytes(), apart, pair % 4);
        left[i] = dot_pairs(Words{} + word, weights[0], left[i]), right[i] = dot_pairs(Words{} + word, weights[1], right[i]);
      }
    }
  }
};

}  // namespace STANCHION_ISA
