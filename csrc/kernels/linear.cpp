#include "linear.h"

#include "plan.h"

namespace STANCHION_ISA {
namespace {

// How far ahead of a lone tile the weights are fetched, in one stream and in each of several.
constexpr size_t kPrefetchBytes = 8192, kBundlePrefetchBytes = 512;
// An octet's lines are asked for together. From further off, that holds up the processor's own fetching.
constexpr size_t kInt16BundlePrefetchBytes = 256;
// With this many tiles, the first leaves the others a plain copy of a squeezed panel.
constexpr int kTilesForCopy = 4;

// Some ranks of x * A^T, for a few rows that have one adapter.
struct Shrink {
  static constexpr int kRanks = 16;
  const Plan* plan;
  int first_row, rows, first_rank;

  void run(float* scratch) const {
    const Product& product = *plan->product;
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
    const Product& product = *plan.product;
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
  const int first = plan.first_row(tile), height = plan.height(tile);
  const Matrix& matrix = *plan.product->matrix;
  for (int row = 0; row < height; row++) {
    if (row + 1 < height) prefetch(plan.product->x[first + row + 1], matrix.inputs);
    if (plan.product->before) (*plan.product->before)(first + row);
    const float* x = in_stored_order(matrix, plan.product->x[first + row]);
    Tile::pack(x, matrix, row, height, scratch + plan.packed(tile));
  }
}

// Where the sums of one tile and one panel go.
class Outputs {
 public:
  Outputs(const Plan& plan, int panel, int first_row, int height)
      : plan_(plan), product_(*plan.product), matrix_(*product_.matrix), panel_(panel), first_row_(first_row), height_(height),
        first_(panel * matrix_.outputs_per_panel()), sides_(matrix_.gated || first_ + kLanes < matrix_.outputs ? 2 : 1) {}

  // What `finish` will touch, which arrives while the tile is multiplied.
  void fetch() const {
    for (int row = first_row_; row < first_row_ + height_; row++) {
      prefetch(product_.out[row] + first_, matrix_.outputs_per_panel());
      if (product_.residual.data) prefetch(product_.residual[row] + first_, matrix_.outputs_per_panel());
    }
  }

  void fetch_adapters() const {
    for (int row = first_row_, end = row + height_; row < end; row = product_.end_of_run(row, end)) {
      const Adapter* adapter = product_.adapter(row);
      for (int half = 0; adapter && half <= matrix_.gated; half++) adapter->prefetch_b(half, first_ / kLanes);
    }
  }

  STANCHION_KERNEL void finish(Vec (*__restrict sums)[2], const float* scratch) const {
    for (int side = 0; side < sides_; side++) adjust(sums, side);
    if (plan_.ranks) add_deltas(sums, scratch);
    activate(sums);
    const RowView<float> out = product_.out;
    const RowView<const float> residual = product_.residual;
    for (int side = 0; side < (matrix_.gated ? 1 : sides_); side++) {
      const int at = column(side), count = matrix_.outputs - at;
      for (int i = 0, row = first_row_, end = row + height_; row < end; i++, row++) {
        const Vec value = sums[i][side];
        store_first(out[row] + at, residual.data ? value + load_first(residual[row] + at, count) : value, count);
      }
    }
  }

 private:
  int half(int side) const { return matrix_.gated ? side : 0; }
  int column(int side) const { return matrix_.gated ? first_ : first_ + side * kLanes; }

  STANCHION_INLINE void adjust(Vec (*sums)[2], int side) const {
    const int stored_row = half(side) * matrix_.outputs + column(side), count = matrix_.outputs - column(side);
    if (matrix_.is_int16()) {
      const Vec scales = read_scales(matrix_.panel(panel_), side);
      for (int i = 0; i < height_; i++) sums[i][side] *= scales;
    }
    if (matrix_.factors) {
      const Vec factors = load_first(matrix_.factors + stored_row, count);
      for (int i = 0; i < height_; i++) sums[i][side] *= factors;
    }
    if (matrix_.bias) {
      const Vec bias = load_first(matrix_.bias + stored_row, count);
      for (int i = 0; i < height_; i++) sums[i][side] += bias;
    }
  }

  STANCHION_KERNEL void add_deltas(Vec (*sums)[2], const float* scratch) const {
    for (int row = first_row_, end; row < first_row_ + height_; row = end) {
      end = product_.end_of_run(row, std::min(first_row_ + height_, row + Adapter::kExpandRows));
      const Adapter* adapter = product_.adapter(row);
      if (!adapter) continue;
      with_count<Adapter::kExpandRows>(end - row, [&](auto rows) {
        for (int side = 0; side < sides_; side++) {
          adapter->expand<rows()>(scratch + plan_.shrunk(row), plan_.ranks, half(side), column(side) / kLanes,
                                  sums + (row - first_row_), side);
        }
      });
    }
  }

  STANCHION_INLINE void activate(Vec (*sums)[2]) const {
    product_.activation.with_fixed_kind([&](const Activation activation) __attribute__((always_inline)) {
      if (matrix_.gated) {
        for (int i = 0; i < height_; i++) sums[i][0] = activation.gate(sums[i][0], sums[i][1]);
      } else {
        for (int i = 0; i < height_; i++) sums[i][0] = activation(sums[i][0]), sums[i][1] = activation(sums[i][1]);
      }
    });
  }

  const Plan& plan_;
  const Product& product_;
  const Matrix& matrix_;
  const int panel_, first_row_, height_, first_, sides_;
};

// One slab of one panel, for a band. `next` is where this thread reads weights afterwards, and `paused`
// keeps the band's sums from slab to slab.
void run_panel(const Plan& plan, int band, int index, Slab slab, const uint8_t* next, Vec (*paused)[2],
               const float* scratch) {
  thread_local Scratch copies;
  const Matrix& matrix = *plan.product->matrix;
  const int tiles = plan.tiles / plan.bands, inputs = slab.end - slab.begin;
  const bool is_last = slab.end == matrix.inputs;
  thread_local int next_index;
  const bool is_first = std::exchange(next_index, index + 1) != index || index == 0;  // of a run of panels
  // Several tiles share out the fetch of what comes next, so memory works while they compute.
  const uint8_t* start = matrix.weights(index, slab.begin);
  const size_t bytes = matrix.bytes_before(inputs), blocks = ceil_div(inputs, 32);
  Panels panels{slab, {start}, tiles == 1 ? ptrdiff_t(kPrefetchBytes) : next - start, (bytes - 1) / (blocks * tiles) + 1};
  // Only a lone tile, since more need the first-level cache for their inputs.
  if (kHasPageStreams && tiles == 1) panels.has_streams = true, panels.ahead = kStreamWindowBytes;
  bool is_squeezed = matrix.is_squeezed();
  if (is_squeezed && tiles >= kTilesForCopy) {
    panels.copy = reinterpret_cast<uint8_t*>(copies.floats(int16_panel_bytes(inputs, false) / sizeof(float)));
  }
  for (int tile = band * tiles; tile < (band + 1) * tiles; tile++, panels.ahead += panels.stride * blocks) {
    const int height = plan.height(tile);
    const Outputs outputs(plan, index, plan.first_row(tile), height);
    if (is_last) outputs.fetch();
    if (is_last && plan.ranks && is_first) outputs.fetch_adapters();
    with_tile(matrix, is_squeezed, [&]<class Tile>(Tile) {
      Vec own[Tile::kRows][2], (*sums)[2] = paused ? std::exchange(paused, paused + height) : own;
      with_count<Tile::kRows>(height, [&](auto rows) {
        Tile::template multiply<rows()>(scratch + plan.packed(tile), matrix, panels, sums);
      });
      if (is_last) outputs.finish(sums, scratch);
    });
    if (!panels.copy) continue;
    panels.ahead += start - panels.copy;
    panels.starts[0] = std::exchange(panels.copy, nullptr), is_squeezed = false;
  }
}

void run_stripe(const Plan& plan, int band, int stripe, const float* scratch) {
  thread_local Scratch sums;
  const Matrix& matrix = *plan.product->matrix;
  const int first = plan.first_panel(stripe), end = plan.first_panel(stripe + 1);
  const size_t rows = plan.first_row(plan.tiles / plan.bands) + 1;  // no band has more
  const auto paused = reinterpret_cast<Vec(*)[2]>(plan.pauses() ? sums.floats((end - first) * rows * kPanelWidth) : nullptr);
  for (Slab slab = plan.slab(0); slab.begin < matrix.inputs; slab = plan.slab(slab.end)) {
    const uint8_t* after = slab.end < matrix.inputs ? matrix.weights(first, slab.end) : matrix.panel(end);
    for (int index = first; index < end; index++) {
      const uint8_t* next = index + 1 < end ? matrix.weights(index + 1, slab.begin) : after;
      run_panel(plan, band, index, slab, next, paused ? paused + (index - first) * rows : nullptr, scratch);
    }
  }
}

template <class Tile>
void run_bundle(const Plan& plan, int index, const float* scratch) {
  const Matrix& matrix = *plan.product->matrix;
  const ptrdiff_t ahead = matrix.is_int16() ? kInt16BundlePrefetchBytes : kBundlePrefetchBytes;
  Panels panels{plan.slab(0), {}, ahead, (matrix.panel_bytes() - 1) / ceil_div(matrix.inputs, 32) + 1};
  for (int p = 0; p < plan.abreast; p++) {
    panels.starts[p] = matrix.weights(index + p * plan.bundles, 0);
    Outputs(plan, index + p * plan.bundles, 0, plan.product->rows).fetch();
  }
  with_count<Tile::kRows>(plan.product->rows, [&](auto rows) {
    constexpr int kRows = rows(), kCount = Tile::abreast(kRows);
    if constexpr (kCount > 1) {
      Vec sums[kCount * kRows][2];
      Tile::template multiply<kRows, kCount>(scratch + plan.packed(0), matrix, panels, sums);
      for (int p = 0; p < kCount; p++) {
        Outputs(plan, index + p * plan.bundles, 0, kRows).finish(sums + p * kRows, scratch);
      }
    }
  });
}

void run_task(const Plan& plan, int task, const float* scratch) {
  const Matrix& matrix = *plan.product->matrix;
  if (task >= plan.bundles) {
    const int place = task + plan.bundles * (plan.abreast - 1);
    return run_stripe(plan, place / plan.stripes, place % plan.stripes, scratch);
  }
  with_tile(matrix, false, [&]<class Tile>(Tile) { run_bundle<Tile>(plan, task, scratch); });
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
    plan.first_tile = std::exchange(tiles, tiles + plan.tiles);
    plan.first_task = std::exchange(tasks, tasks + plan.tasks());
  }
  const std::vector<Shrink> shrinks = plan_shrinks(plans, floats);
  float* packed = scratch.floats(floats);
  const auto owner = [&](int task, int Plan::* first) -> const Plan& {
    return std::ranges::upper_bound(plans, task, {}, first)[-1];
  };
  pool.run(tiles + int(shrinks.size()), [&](int task) {
    if (task >= tiles) return shrinks[task - tiles].run(packed);
    const Plan& plan = owner(task, &Plan::first_tile);
    with_tile(*plan.product->matrix, false, [&]<class Tile>(Tile) {
      pack_tile<Tile>(plan, task - plan.first_tile, packed);
    });
  });
  pool.run(tasks, [&](int task) {
    const Plan& plan = owner(task, &Plan::first_task);
    run_task(plan, task - plan.first_task, packed);
  });
}

}  // namespace STANCHION_ISA
