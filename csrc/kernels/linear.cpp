#include "linear.h"

#include "outputs.h"

namespace STANCHION_ISA {
namespace {

// How far ahead of a lone tile the weights are fetched: in one stream, in all of a panel's planes together, and
// in each of a bundle's panels. From further off, the last two would hold up the processor's own fetching.
constexpr size_t kPrefetchBytes = 8192, kPlanesPrefetchBytes = 3072, kBundlePrefetchBytes = 1024;

// Some ranks of x * A^T, for a few rows that have one adapter.
struct Shrink {
  static constexpr int kRanks = 16;
  const Plan* plan;
  int first_row, rows, first_rank;

  void run(float* scratch) const {
    const Product& product = plan->product;
    const Adapter& adapter = *product.adapter(first_row);
    const float* x[Adapter::kShrinkRows];
    for (int i = 0; i < rows; i++) x[i] = product.x[first_row + i];
    adapter.shrink({x, size_t(rows)}, product.matrix->inputs, first_rank, std::min(adapter.ranks, first_rank + kRanks),
                   scratch + plan->shrunk(first_row), plan->ranks);
  }
};

// Makes room for them after `floats`. Those that read the same weights are neighbours.
std::vector<Shrink> plan_shrinks(std::vector<Plan>& plans, size_t& floats) {
  std::vector<Shrink> shrinks;
  for (Plan& plan : plans) {
    const Product& product = plan.product;
    for (int first = 0, end; product.slots && first < product.rows; first = end) {
      end = product.end_of_run(first, product.rows);
      const Adapter* adapter = product.adapter(first);
      if (!adapter) continue;
      plan.ranks = std::max(plan.ranks, round_up(adapter->ranks, kLogicalLanes));
      for (int rank = 0; rank < adapter->ranks; rank += Shrink::kRanks) {
        for (int row = first; row < end; row += Adapter::kShrinkRows) {
          shrinks.push_back({&plan, row, std::min(Adapter::kShrinkRows, end - row), rank});
        }
      }
    }
    plan.shrunk_offset = floats;
    floats += size_t(product.rows) * plan.ranks;
  }
  return shrinks;
}

// The result may lie in memory that this thread's next call reuses.
const float* in_stored_order(const Matrix& matrix, const float* x) {
  if (!matrix.order) return x;
  thread_local Scratch scratch;
  float* sorted = scratch.floats(matrix.inputs);
  for (int k = 0; k < matrix.inputs; k++) sorted[k] = x[matrix.order[k]];
  return sorted;
}

template <class Tile>
void pack_tile(const Plan& plan, int tile, float* scratch) {
  const int first = plan.tiles.first(tile), height = plan.tiles.size(tile);
  const Product& product = plan.product;
  const Matrix& matrix = *product.matrix;
  float* packed = scratch + plan.packed(tile);
  prefetch(product.x[first], matrix.inputs);
  prefetch_to_write(packed, height * plan.row_floats);
  for (int row = 0; row < height; row++) {
    if (row + 1 < height) prefetch(product.x[first + row + 1], matrix.inputs);
    if (product.before) (*product.before)(first + row);
    Tile::pack(in_stored_order(matrix, product.x[first + row]), matrix, row, height, packed);
  }
}

// One slab of a stripe's panels. A band's tiles share out the fetch of what comes a strip later, so that
// memory works while they compute.
class Feed {
 public:
  Feed(const Plan& plan, int first_panel, int end_panel, Slab slab)
      : matrix_(*plan.product.matrix), end_(slab.end), last_panel_(end_panel - 1),
        first_group_(slab.begin ? slab.begin / matrix_.group : 0), is_lone_(plan.band_tiles == 1),
        skips_cache_(is_wide_zen() && matrix_.outgrows_cache && plan.bands == 1) {
    const bool is_last = slab.end == matrix_.inputs;
    const size_t before = offset(slab.begin), after = offset(slab.end);
    stride_ = uint32_t(after - before - 1) / (blocks(slab) * plan.band_tiles) + 1;
    strip_bytes_ = offset(plan.strip(slab, slab.begin).end) - before;
    to_next_panel_ = matrix_.panel_bytes - (after - before);
    to_next_slab_ = is_last ? 0 : matrix_.panel(first_panel) - matrix_.panel(last_panel_);
  }

  Panels for_first_tile(int panel, Slab strip) const {
    const uint8_t* start = matrix_.panel(panel) + offset(strip.begin);
    Panels panels{strip, matrix_.header(panel, first_group_), start, matrix_.plane_bytes, 0, stride_};
    panels.skips_cache = skips_cache_;
    const ptrdiff_t gap = strip.end < end_ ? 0 : panel < last_panel_ ? to_next_panel_ : to_next_slab_;
    // Only a lone tile fetches pages side by side, since more need the first-level cache for their inputs.
    if (!is_lone_) panels.ahead = strip_bytes_ + gap;
    else if (matrix_.planes() > 1) panels.ahead = kPlanesPrefetchBytes / matrix_.planes();
    else if (kIsIntel) panels.ahead = kStreamWindowBytes, panels.has_page_streams = true;
    else panels.ahead = kPrefetchBytes;
    return panels;
  }

  void pass_on(Panels& panels) const { panels.ahead += stride_ * blocks(panels.slab); }

 private:
  static uint32_t blocks(Slab slab) { return ceil_div(slab.end - slab.begin, 32); }

  // In a panel. Mostly it is one of the ends, which take no division.
  size_t offset(int input) const { return input == 0 ? 0 : input == matrix_.inputs ? matrix_.panel_bytes : matrix_.bytes_before(input); }

  const Matrix& matrix_;
  const int end_, last_panel_, first_group_;
  const bool is_lone_, skips_cache_;
  size_t stride_, strip_bytes_;
  ptrdiff_t to_next_panel_, to_next_slab_;  // from the slab's end, in any panel and in the last
};

template <class Tile>
void run_tile(const Plan& plan, int tile, const Panels& panels, const float* scratch, Vec (*sums)[2]) {
  with_count<Tile::kRows>(plan.tiles.size(tile), [&](auto rows) __attribute__((always_inline)) {
    Tile::template multiply<rows()>(scratch + plan.packed(tile), *plan.product.matrix, panels, sums);
  });
}

template <class FirstTile, class Tile = FirstTile>
void run_tiles(const Plan& plan, int band, int stripe, const float* scratch) {
  thread_local Scratch own;
  thread_local int next_panel;
  const int first_panel = plan.stripes.first(stripe), end_panel = plan.stripes.first(stripe + 1);
  const int first_tile = band * plan.band_tiles, end_tile = first_tile + plan.band_tiles;
  const int first_row = plan.tiles.first(first_tile), rows = plan.tiles.first(end_tile) - first_row;
  const size_t sum_floats = size_t(end_panel - first_panel) * rows * kPanelWidth;  // each panel's, until its last slab
  float* floats = own.floats(sum_floats + plan.copy_bytes() / sizeof(float));
  for (Slab slab = plan.slab(0); slab.begin < slab.end; slab = plan.slab(slab.end)) {
    const bool is_last = slab.end == plan.product.matrix->inputs;
    const Feed feed(plan, first_panel, end_panel, slab);
    Vec(*sums)[2] = reinterpret_cast<Vec(*)[2]>(floats);
    for (int panel = first_panel; panel < end_panel; panel++, sums += rows) {
      const Outputs outputs(plan, panel, first_row, rows);
      const bool begins_run = std::exchange(next_panel, panel + 1) != panel || panel == 0;
      if (is_last && plan.ranks && begins_run) outputs.fetch_adapters();
      for (Slab strip = plan.strip(slab, slab.begin); strip.begin < strip.end; strip = plan.strip(slab, strip.end)) {
        Panels panels = feed.for_first_tile(panel, strip);
        if (plan.expands) panels.copy = reinterpret_cast<uint8_t*>(floats + sum_floats);
        for (int tile = first_tile; tile < end_tile; tile++, feed.pass_on(panels)) {
          const int row = plan.tiles.first(tile);
          if (is_last && strip.begin == slab.begin) outputs.fetch(row, plan.tiles.first(tile + 1));
          const auto run = tile == first_tile ? run_tile<FirstTile> : run_tile<Tile>;
          run(plan, tile, panels, scratch, sums + (row - first_row));
        }
      }
      if (is_last) outputs.finish(sums, scratch);
    }
  }
}

template <class Tile>
void run_bundle(const Plan& plan, int index, const float* scratch) {
  const Matrix& matrix = *plan.product.matrix;
  const size_t stride = uint32_t(matrix.panel_bytes - 1) / ceil_div(matrix.inputs, 32) + 1;
  const size_t apart = plan.bundles * matrix.panel_bytes;
  const Panels panels{plan.slab(0), matrix.header(index), matrix.panel(index), apart, kBundlePrefetchBytes, stride};
  with_count<Tile::kRows>(plan.product.rows, [&](auto rows) {
    constexpr int kRows = rows(), kCount = Tile::abreast(kRows);
    if constexpr (kCount > 1) {
      for (int p = 0; p < kCount; p++) Outputs(plan, index + p * plan.bundles, 0, kRows).fetch(0, kRows);
      Vec sums[kCount * kRows][2];
      Tile::template multiply<kRows, kCount>(scratch + plan.packed(0), matrix, panels, sums);
      for (int p = 0; p < kCount; p++) {
        Outputs(plan, index + p * plan.bundles, 0, kRows).finish(sums + p * kRows, scratch);
      }
    }
  });
}

// One band of one stripe. Only tiles of squeezed weights have a copy to make.
template <class Tile>
void run_stripe(Tile, const Plan& plan, int band, int stripe, const float* scratch) {
  run_tiles<Tile>(plan, band, stripe, scratch);
}

template <template <OctetLayout, Copy> class Tile>
void run_stripe(Tile<kSqueezed, Copy::none>, const Plan& plan, int band, int stripe, const float* scratch) {
  if (plan.expands) run_tiles<Tile<kSqueezed, Copy::makes>, Tile<kSqueezed, Copy::reads>>(plan, band, stripe, scratch);
  else run_tiles<Tile<kSqueezed, Copy::none>>(plan, band, stripe, scratch);
}

void run_task(const Plan& plan, int task, const float* scratch) {
  with_tile(plan.product, [&]<class Tile>(Tile tile) {
    if (task < plan.bundles) return run_bundle<Tile>(plan, task, scratch);
    const int place = task + plan.bundles * (plan.abreast - 1);
    run_stripe(tile, plan, place / plan.stripes.parts, place % plan.stripes.parts, scratch);
  });
}

}  // namespace

void multiply(Pool& pool, Scratch& scratch, std::span<const Product> products) {
  std::vector<Plan> plans;
  size_t floats = 0;
  int tiles = 0, tasks = 0;
  for (const Product& product : products) {
    if (product.rows == 0 || product.matrix->outputs == 0) continue;
    Plan& plan = plans.emplace_back(product, pool.threads());
    plan.offset = std::exchange(floats, floats + product.rows * plan.row_floats);
    plan.first_tile = std::exchange(tiles, tiles + plan.tiles.parts);
    plan.first_task = std::exchange(tasks, tasks + plan.tasks());
  }
  const std::vector<Shrink> shrinks = plan_shrinks(plans, floats);
  float* packed = scratch.floats(floats);
  const auto owner = [all = std::span(plans)](int task, int Plan::* first) -> const Plan& {
    return std::ranges::upper_bound(all.subspan(1), task, {}, first)[-1];
  };
  pool.run(tiles + int(shrinks.size()), [=, &shrinks](int task) {
    if (task >= tiles) return shrinks[task - tiles].run(packed);
    const Plan& plan = owner(task, &Plan::first_tile);
    with_tile(plan.product, [&]<class Tile>(Tile) { pack_tile<Tile>(plan, task - plan.first_tile, packed); });
  });
  pool.run(tasks, [=](int task) {
    const Plan& plan = owner(task, &Plan::first_task);
    run_task(plan, task - plan.first_task, packed);
  });
}

}  // namespace STANCHION_ISA
