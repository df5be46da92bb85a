#include "linear.h"

#include "outputs.h"

namespace STANCHION_ISA {
namespace {

// How far ahead of a lone tile the weights are fetched, in one stream and in each of several.
constexpr size_t kPrefetchBytes = 8192, kBundlePrefetchBytes = 512;
// An octet's lines are asked for together. From further off, that holds up the processor's own fetching.
constexpr size_t kInt16BundlePrefetchBytes = 256;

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

// One tile of one panel. `paused` keeps its sums from slab to slab.
template <class Tile>
STANCHION_INLINE void run_tile(const Plan& plan, int tile, int index, const Panels& panels, Vec (*paused)[2], bool is_first,
                               const float* scratch) {
  const Matrix& matrix = *plan.product.matrix;
  const int first_row = plan.tiles.first(tile), height = plan.tiles.size(tile);
  const bool is_last = panels.slab.end == matrix.inputs;
  const Outputs outputs(plan, index, first_row, height);
  if (is_last) outputs.fetch();
  if (is_last && plan.ranks && is_first) outputs.fetch_adapters();
  Vec own[Tile::kRows][2], (*sums)[2] = paused ? paused : own;
  with_count<Tile::kRows>(height, [&](auto rows) __attribute__((always_inline)) {
    Tile::template multiply<rows()>(scratch + plan.packed(tile), matrix, panels, sums);
  });
  if (is_last) outputs.finish(sums, scratch);
}

// Points `panels` at a plain copy of its squeezed weights, which this thread's next call overwrites.
void expand(Panels& panels) {
  thread_local Scratch copy;
  const int octets = ceil_div(panels.slab.end - panels.slab.begin, kOctet);
  uint8_t* plain = reinterpret_cast<uint8_t*>(copy.floats(octets * octet_bytes(false) / sizeof(float)));
  expand_octets(panels.starts[0], octets, plain);
  panels.ahead += std::exchange(panels.starts[0], plain) - plain;
}

template <class Tile>
void run_stripe(const Plan& plan, int band, int stripe, const float* scratch) {
  thread_local Scratch sums;
  thread_local int next_index;
  const Matrix& matrix = *plan.product.matrix;
  const int first = plan.stripes.first(stripe), end = plan.stripes.first(stripe + 1);
  const int tiles = plan.band_tiles, first_tile = band * tiles;
  const int first_row = plan.tiles.first(first_tile), rows = plan.tiles.first(first_tile + tiles) - first_row;
  const auto paused = reinterpret_cast<Vec(*)[2]>(plan.pauses() ? sums.floats(size_t(end - first) * rows * kPanelWidth) : nullptr);
  size_t before = matrix.lead_bytes(), after;  // where the slab lies in each panel
  for (Slab slab = plan.slab(0); slab.begin < matrix.inputs; slab = plan.slab(slab.end), before = after) {
    const bool is_last = slab.end == matrix.inputs;
    after = is_last ? plan.panel_bytes : matrix.bytes_before(slab.end);
    const uint32_t blocks = ceil_div(slab.end - slab.begin, 32);
    const uint32_t stride = uint32_t(after - before + matrix.lead_bytes() - 1) / (blocks * tiles) + 1;
    const uint8_t* next_slab = is_last ? plan.panel(end) + matrix.lead_bytes() : plan.panel(first) + after;
    for (int index = first; index < end; index++) {
      const bool is_first = std::exchange(next_index, index + 1) != index || index == 0;  // of a run of panels
      // Several tiles share out the fetch of what comes next, so memory works while they compute.
      const uint8_t* start = plan.panel(index) + before;
      Panels panels{slab, {start}, index + 1 < end ? ptrdiff_t(plan.panel_bytes) : next_slab - start, stride};
      if (plan.expands) {
        expand(panels);
      } else if (tiles == 1) {
        // Only a lone tile fetches side by side, since more need the first-level cache for their inputs.
        panels.has_streams = kHasPageStreams, panels.ahead = kHasPageStreams ? kStreamWindowBytes : kPrefetchBytes;
      }
      for (int tile = first_tile; tile < first_tile + tiles; tile++, panels.ahead += stride * blocks) {
        const int row = (index - first) * rows + plan.tiles.first(tile) - first_row;
        run_tile<Tile>(plan, tile, index, panels, paused ? paused + row : nullptr, is_first, scratch);
      }
    }
  }
}

template <class Tile>
void run_bundle(const Plan& plan, int index, const float* scratch) {
  const Matrix& matrix = *plan.product.matrix;
  const ptrdiff_t ahead = matrix.is_int16() ? kInt16BundlePrefetchBytes : kBundlePrefetchBytes;
  Panels panels{plan.slab(0), {}, ahead, uint32_t(plan.panel_bytes - 1) / ceil_div(matrix.inputs, 32) + 1};
  with_count<Tile::kRows>(plan.product.rows, [&](auto rows) {
    constexpr int kRows = rows(), kCount = Tile::abreast(kRows);
    if constexpr (kCount > 1) {
      for (int p = 0; p < kCount; p++) {
        panels.starts[p] = plan.panel(index + p * plan.bundles) + matrix.lead_bytes();
        Outputs(plan, index + p * plan.bundles, 0, kRows).fetch();
      }
      Vec sums[kCount * kRows][2];
      Tile::template multiply<kRows, kCount>(scratch + plan.packed(0), matrix, panels, sums);
      for (int p = 0; p < kCount; p++) {
        Outputs(plan, index + p * plan.bundles, 0, kRows).finish(sums + p * kRows, scratch);
      }
    }
  });
}

void run_task(const Plan& plan, int task, const float* scratch) {
  with_tile(*plan.product.matrix, [&]<class Tile>(Tile) {
    if (task < plan.bundles) return run_bundle<Tile>(plan, task, scratch);
    const int place = task + plan.bundles * (plan.abreast - 1);
    const auto run = plan.expands ? run_stripe<Int16Tile<false>> : run_stripe<Tile>;
    run(plan, place / plan.stripes.parts, place % plan.stripes.parts, scratch);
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
    with_tile(*plan.product.matrix, [&]<class Tile>(Tile) { pack_tile<Tile>(plan, task - plan.first_tile, packed); });
  });
  pool.run(tasks, [=](int task) {
    const Plan& plan = owner(task, &Plan::first_task);
    run_task(plan, task - plan.first_task, packed);
  });
}

}  // namespace STANCHION_ISA
