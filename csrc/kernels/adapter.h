// LoRA. A row shrinks its input to a few values while the matmul packs it, and expands those as
// each panel is finished, so an adapter adds no barrier.
#pragma once

#include <span>
#include <vector>

#include "batch.h"
#include "dispatch.h"
#include "numerics.h"

namespace STANCHION_ISA {

// What one adapter adds to the sums of one matrix.
struct Adapter {
  // Ranks are summed in this many chains, and a delta's are padded with zeros to a multiple of it.
  static constexpr int kAbreast = 4;
  // B is fetched this far ahead, so that it arrives while the next panel is multiplied.
  static constexpr size_t kLaterPanelBytes = 1024;

  // Part of a delta's B, which lies in one half of a gated matrix. It is padded with zeros to whole
  // vectors of the matrix's outputs, so where ranks cut those cannot change a result.
  struct Piece {
    int half;
    int first_vector, vectors;
    int first_rank, ranks;
    const void* b;  // [vectors][ranks][kLanes]
  };

  CacheType type = CacheType::float32;
  int ranks = 0;            // of all its deltas
  const void* a = nullptr;  // [ranks / kAbreast][inputs / kLogicalLanes][kAbreast][kLogicalLanes]
  std::vector<Piece> pieces = {};

  // Rows that meet a weight together, as far as the registers hold their totals.
  static constexpr int kShrinkRows = kLanes == kLogicalLanes ? 4 : 1, kExpandRows = kRegisters / 8;

  // Writes ranks [first, end) of x * A^T for each row, `stride` apart.
  void shrink(std::span<const float* const> rows, int inputs, int first, int end, float* shrunk, size_t stride) const;

  // Calls visit(piece, b) for each piece that meets this vector of outputs.
  template <class Visit>
  STANCHION_INLINE void each_piece(int half, int vector, Visit visit) const {
    for (const Piece& piece : pieces) {
      const int index = vector - piece.first_vector;
      if (piece.half != half || index < 0 || index >= piece.vectors) continue;
      with_type(type, [&]<class T>(T) __attribute__((always_inline)) {
        visit(piece, static_cast<const T*>(piece.b) + size_t(index) * piece.ranks * kLanes);
      });
    }
  }

  // Where a thread starts, no `expand` has fetched ahead.
  void prefetch_b(int half, int vector) const {
    each_piece(half, vector, [](const Piece&, const auto* b) { prefetch(b, kLaterPanelBytes / sizeof *b); });
  }

  // Adds each row's delta to its sum.
  template <int Rows>
  STANCHION_INLINE void expand(const float* shrunk, size_t stride, int half, int vector, Vec (*sums)[2], int side) const {
    Vec totals[Rows][kAbreast] = {};
    each_piece(half, vector, [&](const Piece& piece, const auto* b) __attribute__((always_inline)) {
      const float* own = shrunk + piece.first_rank;
      for (const float* end = own + piece.ranks; own < end; own += kAbreast, b += kAbreast * kLanes) {
        prefetch(b + kLaterPanelBytes / sizeof *b, kAbreast * kLanes);
        STANCHION_UNROLL for (int i = 0; i < kAbreast; i++) {
          const Vec weights = load(b + i * kLanes);
          STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
            totals[row][i] = fma(splat(own[row * stride + i]), weights, totals[row][i]);
          }
        }
      }
    });
    STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
      sums[row][side] += (totals[row][0] + totals[row][1]) + (totals[row][2] + totals[row][3]);
    }
  }
};

}  // namespace STANCHION_ISA
