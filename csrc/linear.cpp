#include "linear.h"

#include "tiles.h"

namespace STANCHION_ISA {
namespace {

// How far ahead of a lone tile the weights are fetched.
constexpr size_t kPrefetchBytes = 8192;
// Many rows share one plain copy of a squeezed panel, if it would stay in the second-level cache.
// Otherwise each tile expands the panel for itself.
constexpr int kRowsToCopyFor = 20;
constexpr size_t kLargestCopy = 512 << 10;

template <class Body>
void with_tile(const Matrix& matrix, Body body) {
  with_format(matrix.format, [&](auto format) {
    if constexpr (is_integer(format())) {
      if (matrix.round_inputs) return body(IntegerTile<format()>{});
    }
    body(FloatTile<format()>{});
  });
}

// A product, cut into tiles of nearly equal height: a thin last tile would waste registers.
struct Plan {
  const Product* product;
  int tiles;
  size_t row_floats;
  size_t offset;  // of its packed inputs in the scratch
  int first_tile, first_panel;  // among all the job's

  int first_row(int tile) const { return tile * product->rows / tiles; }
  int height(int tile) const { return first_row(tile + 1) - first_row(tile); }
  size_t packed(int tile) const { return offset + first_row(tile) * row_floats; }
};

template <class Tile>
void pack_tile(const Plan& plan, int tile, float* scratch) {
  const int first = plan.first_row(tile), height = plan.height(tile);
  for (int row = 0; row < height; row++) {
    Tile::pack(plan.product->x[first + row], plan.product->matrix->inputs, row, height,
               scratch + plan.packed(tile));
  }
}

void finish(const Product& product, int panel, int first_row, int height, const Vec (*sums)[2]) {
  const Matrix& matrix = *product.matrix;
  const int end = std::min(matrix.outputs, (panel + 1) * matrix.outputs_per_panel());
  for (int column = panel * matrix.outputs_per_panel(), side = 0; column < end;
       column += kLanes, side++) {
    const int count = matrix.outputs - column;
    const auto biased = [&](Vec sum, int stored_row) {
      return matrix.bias ? sum + load_first(matrix.bias + stored_row, count) : sum;
    };
    for (int row = 0; row < height; row++) {
      Vec value = biased(sums[row][side], column);
      if (matrix.gated) value = silu(value) * biased(sums[row][1], matrix.outputs + column);
      if (product.residual.data) value += load_first(product.residual[first_row + row] + column, count);
      store_first(product.out[first_row + row] + column, value, count);
    }
  }
}

template <class Tile>
void run_tiles(const Plan& plan, int index, const uint8_t* panel, const float* scratch) {
  const Matrix& matrix = *plan.product->matrix;
  // Several tiles share out the fetch of the next panel, so memory works while they compute.
  const size_t bytes = matrix.held_bytes(index), blocks = ceil_div(matrix.inputs, 32);
  const size_t stride = (bytes - 1) / (blocks * plan.tiles) + 1;
  Lookahead ahead{matrix.panel(index) + (plan.tiles == 1 ? kPrefetchBytes : bytes), stride};
  for (int tile = 0; tile < plan.tiles; tile++, ahead.address += stride * blocks) {
    const int height = plan.height(tile);
    Vec sums[Tile::kRows][2];
    with_count<Tile::kRows>(height, [&](auto rows) {
      Tile::template multiply<rows()>(scratch + plan.packed(tile), matrix, panel, ahead, sums);
    });
    finish(*plan.product, index, plan.first_row(tile), height, sums);
  }
}

void run_panel(const Plan& plan, int index, const float* scratch) {
  const Matrix& matrix = *plan.product->matrix;
  const bool copy_pays = plan.product->rows >= kRowsToCopyFor && matrix.panel_bytes() <= kLargestCopy;
  if (kSqueezingPays && matrix.is_squeezed(index) && !copy_pays) {
    return run_tiles<SqueezedTile>(plan, index, matrix.panel(index), scratch);
  }
  with_tile(matrix, [&]<class Tile>(Tile) {
    run_tiles<Tile>(plan, index, matrix.plain_panel(index), scratch);
  });
}

}  // namespace

void multiply(Pool& pool, Scratch& scratch, std::span<const Product> products) {
  std::vector<Plan> plans;
  size_t floats = 0;
  int tiles = 0, panels = 0;
  for (const Product& product : products) {
    if (product.rows == 0 || product.matrix->outputs == 0) continue;
    with_tile(*product.matrix, [&]<class Tile>(Tile) {
      plans.push_back({&product, ceil_div(product.rows, Tile::kRows),
                       Tile::floats_per_row(product.matrix->inputs), floats, tiles, panels});
    });
    floats += product.rows * plans.back().row_floats;
    tiles += plans.back().tiles;
    panels += product.matrix->panels();
  }
  float* packed = scratch.floats(floats);
  const auto owner = [&](int task, int Plan::* first) -> const Plan& {
    return std::ranges::upper_bound(plans, task, {}, first)[-1];
  };
  pool.run(tiles, [&](int task) {
    const Plan& plan = owner(task, &Plan::first_tile);
    with_tile(*plan.product->matrix, [&]<class Tile>(Tile) {
      pack_tile<Tile>(plan, task - plan.first_tile, packed);
    });
  });
  pool.run(panels, [&](int task) {
    const Plan& plan = owner(task, &Plan::first_panel);
    run_panel(plan, task - plan.first_panel, packed);
  });
}

}  // namespace STANCHION_ISA
