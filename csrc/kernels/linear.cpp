#include "linear.h"

#include "tiles.h"

namespace STANCHION_ISA {
namespace {

// How far ahead of a lone tile the weights are fetched, in one stream and in each of several.
constexpr size_t kPrefetchBytes = 8192, kBundlePrefetchBytes = 512;
// An octet's lines are asked for together. From further off, that holds up the processor's own fetching.
constexpr size_t kInt16BundlePrefetchBytes = 256;
// The first tile leaves the others a plain copy of a squeezed panel, if that would stay in the
// second-level cache. Otherwise each expands the panel for itself.
constexpr size_t kLargestCopy = 256 << 10;
// Every panel meets one band of rows before any meets the next, so that the band's packed inputs stay
// in the second-level cache. A thinner band than this would wait for the weights instead.
constexpr size_t kBandBytes = 384 << 10;
constexpr int kThinnestBand = 32, kUncachedBand = 256, kOwnBand = 96;

// Squeezed or not, a matrix's panels take inputs that are packed alike.
template <class Body>
void with_tile(const Matrix& matrix, bool is_squeezed, Body body) {
  if (matrix.is_int16()) return is_squeezed ? body(Int16Tile<kLanes >= 16>{}) : body(Int16Tile<false>{});
  with_format(matrix.format, [&](auto format) {
    if constexpr (is_integer(format())) {
      if (matrix.round_inputs) return body(IntegerTile<format()>{});
    }
    body(FloatTile<format()>{});
  });
}

int count_bands(int rows, size_t row_floats, int threads) {
  const int fitting = int(kBandBytes / sizeof(float) / row_floats);
  const int bands = ceil_div(rows, fitting >= kThinnestBand ? fitting : kUncachedBand);
  // With bands of its own, a thread reads and writes the rows that it had in the op before.
  return rows >= threads * kOwnBand ? round_up(bands, threads) : bands;
}

// A product, cut into tiles of nearly equal height: a thin last tile would waste registers.
//
// A task is a panel, or a bundle of them. Few rows wait for memory, and a core reads several
// streams faster than one. Bundle i has panels i, i + bundles, ..., so its streams run on in the next.
struct Plan {
  const Product* product;
  int tiles;
  size_t row_floats;
  size_t offset;  // of its packed inputs in the scratch
  int first_tile, first_task;  // among all the job's
  int abreast, bundles, bands;
  int ranks = 0;            // the most that a row's adapter has
  size_t shrunk_offset = 0;  // of each row's x * A^T in the scratch

  int tasks() const { return bands * product->matrix->panels() - bundles * (abreast - 1); }
  int first_row(int tile) const { return int(int64_t(tile) * product->rows / tiles); }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  size_t packed(int tile) const { return offset + first_row(tile) * row_floats; }
  size_t shrunk(int row) const { return shrunk_offset + size_t(row) * ranks; }
};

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
      : plan_(plan), product_(*plan.product), matrix_(*product_.matrix), first_row_(first_row), height_(height),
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
  const int first_row_, height_, first_, sides_;
};

void run_panel(const Plan& plan, int band, int index, const float* scratch) {
  thread_local Scratch copies;
  const Matrix& matrix = *plan.product->matrix;
  const int tiles = plan.tiles / plan.bands;
  thread_local int next_index;
  const bool is_first = std::exchange(next_index, index + 1) != index || index == 0;  // of a run of panels
  // Several tiles share out the fetch of the next panel, so memory works while they compute.
  const size_t bytes = matrix.panel_bytes(), blocks = ceil_div(matrix.inputs, 32);
  Panels panels{{matrix.panel(index)}, ptrdiff_t(tiles == 1 ? kPrefetchBytes : bytes), (bytes - 1) / (blocks * tiles) + 1};
  bool is_squeezed = matrix.is_squeezed();
  uint8_t* copy = nullptr;
  if (const size_t plain = int16_panel_bytes(matrix.inputs, false); is_squeezed && tiles > 1 && plain <= kLargestCopy) {
    copy = reinterpret_cast<uint8_t*>(copies.floats(plain / sizeof(float)));
    panels.copy = std::copy_n(matrix.panel(index), kInt16HeaderBytes, copy);
  }
  for (int tile = band * tiles; tile < (band + 1) * tiles; tile++, panels.ahead += panels.stride * blocks) {
    const int height = plan.height(tile);
    const Outputs outputs(plan, index, plan.first_row(tile), height);
    outputs.fetch();
    if (plan.ranks && is_first) outputs.fetch_adapters();
    with_tile(matrix, is_squeezed, [&]<class Tile>(Tile) {
      Vec sums[Tile::kRows][2];
      with_count<Tile::kRows>(height, [&](auto rows) {
        Tile::template multiply<rows()>(scratch + plan.packed(tile), matrix, panels, sums);
      });
      outputs.finish(sums, scratch);
    });
    if (!panels.copy) continue;
    panels.ahead += panels.starts[0] - copy;
    panels.starts[0] = copy, panels.copy = nullptr, is_squeezed = false;
  }
}

template <class Tile>
void run_bundle(const Plan& plan, int index, const float* scratch) {
  const Matrix& matrix = *plan.product->matrix;
  const ptrdiff_t ahead = matrix.is_int16() ? kInt16BundlePrefetchBytes : kBundlePrefetchBytes;
  Panels panels{{}, ahead, (matrix.panel_bytes() - 1) / ceil_div(matrix.inputs, 32) + 1};
  for (int p = 0; p < plan.abreast; p++) {
    panels.starts[p] = matrix.panel(index + p * plan.bundles);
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
    return run_panel(plan, place / matrix.panels(), place % matrix.panels(), scratch);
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
    with_tile(*product.matrix, false, [&]<class Tile>(Tile) {
      const Matrix& matrix = *product.matrix;
      const int abreast = Tile::abreast(product.rows), bundles = matrix.panels() / abreast;
      // Too few tasks would leave threads idle.
      const bool is_bundled = abreast > 1 && bundles >= 4 * pool.threads();
      const size_t row_floats = Tile::floats_per_row(matrix.inputs);
      const int bands = count_bands(product.rows, row_floats, pool.threads());
      plans.push_back({&product, round_up(ceil_div(product.rows, Tile::kRows), bands), row_floats, floats, tiles,
                       tasks, abreast, is_bundled ? bundles : 0, bands});
    });
    floats += product.rows * plans.back().row_floats;
    tiles += plans.back().tiles;
    tasks += plans.back().tasks();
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
