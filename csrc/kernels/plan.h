// How a product is cut up, for the registers, the second-level cache and the threads.
//
//   rows     tiles of nearly equal height, in bands
//   inputs   slabs, narrow enough that a band's packed inputs for one of them stay in the cache. A few tiles
//            take a slab in strips, so that its weights are still in the first-level cache for the last of them
//   outputs  panels, in stripes. A slab meets all of a stripe before the next slab meets any
//
// A task is one band of one stripe, or a bundle of panels that are read abreast. Bundle i has panels
// i, i + bundles, ..., so its streams run on in the next.
#pragma once

#include "linear.h"
#include "winograd.h"

namespace STANCHION_ISA {

// Calls body(the kind of tile for this product).
template <class Body>
void with_tile(const Product& product, Body body) {
  const Matrix& matrix = *product.matrix;
  // A lone tile waits for memory, so it would only pay for Winograd's terms.
  if (matrix.is_int16() && is_wide_zen() && product.rows > Int16Tile<kPlain>::kRows) {
    return matrix.is_squeezed() ? body(WinogradTile<kSqueezed>{}) : body(WinogradTile<kPlain>{});
  }
  if (matrix.is_int16()) return matrix.is_squeezed() ? body(Int16Tile<kSqueezed>{}) : body(Int16Tile<kPlain>{});
  with_format(matrix.format, [&](auto format) {
    if constexpr (is_integer(format())) {
      if (matrix.round_inputs) return body(IntegerTile<format()>{});
    }
    body(FloatTile<format()>{});
  });
}

struct Plan {
  static constexpr size_t kCachedFloats = (384 << 10) / sizeof(float);
  // A thinner band would wait for the weights, which every band reads.
  static constexpr int kThinnestBand = 32, kTallestBand = 256;
  // With a band of its own, a thread reads and writes the rows that it had in the op before.
  static constexpr int kOwnBand = 96;
  // A panel's slab has to stay in the cache too, for the band's later tiles.
  static constexpr int kWidestSlab = 4096;
  // With more, a band's first tile expands each squeezed panel for the others.
  static int most_squeezed_rows() { return is_wide_zen() ? 12 : kRegisters == 32 ? 36 : 6; }
  // The product's first tile is shorter for it, to free registers. With several bands, that matters little.
  static constexpr int kRowsForExpanding = 2;
  static constexpr int kWidestStripe = 16, kTasksPerThread = 4;
  // With fewer rows, one panel is too little work to repay a task.
  static constexpr int kFewRows = 32, kStripeForFewRows = 4;

  // Threads come here for each task, so what takes a division is worked out once.
  struct Cut {
    int parts = 0;
    int lack = 0;       // by which the first part is shorter
    uint64_t step = 0;  // in units of 2^-32

    Cut() = default;
    Cut(int whole, int parts, int lack = 0) : parts(parts), lack(lack), step(((uint64_t(whole + lack) << 32) + parts - 1) / parts) {}
    int first(int part) const { return std::max(0, int(part * step >> 32) - lack); }
    int size(int part) const { return first(part + 1) - first(part); }
  };

  Product product;
  size_t row_floats;  // once packed
  Cut tiles, stripes;  // of rows, and of panels
  int bands, band_tiles, slab_width, strip_width, abreast, bundles;
  bool expands;                        // each squeezed panel into a copy, for a band's later tiles
  size_t offset = 0;                   // of its packed inputs in the scratch
  int first_tile = 0, first_task = 0;  // among all the job's
  int ranks = 0;                       // the most that a row's adapter has
  size_t shrunk_offset = 0;            // of each row's x * A^T in the scratch

  Plan(const Product& planned, int threads) : product(planned) {
    const Matrix& matrix = *product.matrix;
    const int rows = product.rows, panels = matrix.panels(), enough_tasks = kTasksPerThread * threads;
    with_tile(product, [&]<class Tile>(Tile) {
      row_floats = Tile::floats_per_row(matrix.inputs), abreast = Tile::abreast(rows);
      const int fitting = int(kCachedFloats / Tile::floats_per_row(matrix.grain()));
      bands = ceil_div(rows, fitting < kThinnestBand ? kTallestBand : std::min(fitting, kTallestBand));
      if (rows >= threads * kOwnBand) bands = round_up(bands, threads);
      expands = matrix.is_squeezed() && ceil_div(rows, bands) > most_squeezed_rows();
      const int lack = expands ? kRowsForExpanding : 0;
      band_tiles = ceil_div(ceil_div(rows + lack, Tile::kRows), bands);
      tiles = {rows, bands * band_tiles, lack};
    });
    const int to_fit = int((ceil_div(rows, bands) * row_floats - 1) / kCachedFloats + 1);
    const int slabs = tiles.parts == 1 ? 1 : std::max(to_fit, ceil_div(matrix.inputs, kWidestSlab));
    slab_width = round_up(ceil_div(matrix.inputs, slabs), matrix.grain());
    const bool has_strips = is_wide_zen() && matrix.is_int16() && tiles.parts > 1 && rows < kFewRows;
    strip_width = has_strips ? matrix.grain() : slab_width;
    int widest = pauses() ? kWidestStripe : 1;
    if (rows < kFewRows && abreast == 1) widest = std::max(widest, kStripeForFewRows);  // bundles count stripes as panels
    stripes = {panels, std::min(panels, round_up(ceil_div(panels, widest), enough_tasks))};
    bundles = abreast > 1 && panels / abreast >= enough_tasks ? panels / abreast / threads * threads : 0;
  }

  bool pauses() const { return slab_width < product.matrix->inputs; }
  int tasks() const { return bands * stripes.parts - bundles * (abreast - 1); }
  size_t copy_bytes() const { return expands ? kExpanded.bytes(strip_width) : 0; }
  Slab slab(int begin) const { return {begin, std::min(begin + slab_width, product.matrix->inputs)}; }
  Slab strip(Slab slab, int begin) const { return {begin, std::min(begin + strip_width, slab.end)}; }
  size_t packed(int tile) const { return offset + tiles.first(tile) * row_floats; }
  size_t shrunk(int row) const { return shrunk_offset + size_t(row) * ranks; }
};

}  // namespace STANCHION_ISA
