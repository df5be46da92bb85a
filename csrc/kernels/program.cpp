#include "program.h"

#include <numeric>

namespace STANCHION_ISA {
namespace {

constexpr int kRowsPerTask = 8;

void check_table(const Paging& paging, const Span& span) {
  require(size_t(paging.group) < span.tables.size(), "a span lacks a page table");
  const PageTable table = paging.table(span);
  require(ceil_div(span.end(), paging.page_size) <= table.end, "a span's pages do not cover it");
  for (int index = table.first; index < table.end; index++) {
    const bool is_optional = paging.is_recurrent && (paging.reach == 0 || index * paging.page_size >= span.start);
    if (table[index] == kNoPage && is_optional) continue;
    require(0 <= table[index] && table[index] < paging.pages, "a page is outside the cache");
  }
}

void check_joined(const Span& span) {
  int free = span.start;
  for (const auto [start, end] : span.joined) {
    require(free <= start && start < end && end <= span.end(), "joined ranges must lie in their span, in order");
    free = end;
  }
}

void check_coordinates(const Span& span, Coordinates bounds) {
  require(span.coordinates.empty() || int(span.coordinates.size()) == span.rows, "each row needs coordinates");
  for (int row = span.first_row; row < span.first_row + span.rows; row++) {
    for (int axis = 0; axis < kAxes; axis++) {
      const int coordinate = span.coordinate(row, axis);
      require(0 <= coordinate && coordinate < bounds[axis], "a row is outside the model's positions");
    }
  }
}

}  // namespace

void Program::for_each_row(std::function<void(size_t)> op) { row_ops_.ops.push_back(std::move(op)); }

void Program::run_rows(const RowOps& ops, const Batch& batch) const {
  if (!ops.ops.empty()) pool_.run(batch.rows, kRowsPerTask, ops);
}

void Program::add(Call call) {
  calls_.push_back([before = std::exchange(row_ops_, {}), call, this](const Batch& batch) {
    run_rows(before, batch);
    call(batch);
  });
}

void Program::embed(const Matrix& held, int first, int table_rows, std::optional<int> axis, float* out) {
  int& bound = axis ? coordinates_.at(*axis) : vocabulary_;
  bound = std::min(bound, table_rows), reads_spans_ = true;
  add([=, this](const Batch& batch) {
    pool_.run(batch.rows, [&](int row) {
      const int index = (axis ? batch.span_of(row).coordinate(row, *axis) : batch.tokens[row]) - first;
      float* to = out + size_t(row) * held.inputs;
      if (0 <= index && index < held.outputs) held.read_row(index, to);
      else std::fill_n(to, held.inputs, 0.0f);
    });
  });
}

void Program::norm(const float* x, int heads, const Norm& norm, float* out) {
  for_each_row([=](size_t row) {
    prefetch(x + (row + 1) * heads * norm.width, heads * norm.width);
    prefetch_to_write(out + (row + 1) * heads * norm.width, heads * norm.width);
    for (size_t head = row * heads; head < (row + 1) * heads; head++) {
      norm.apply(x + head * norm.width, out + head * norm.width);
    }
  });
}

void Program::combine(Columns x, Columns y, bool multiplies, Activation activation, float* out) {
  for_each_row([=](size_t row) {
    const float *left = x.rows[row], *right = y.rows[row];
    for (int i = 0; i < x.count; i += kLanes) {
      const int count = x.count - i;
      const Vec a = load_first(left + i, count);
      const Vec b = y.count == 1 ? splat(*right) : load_first(right + i, count);
      store_first(out + row * x.count + i, activation(multiplies ? a * b : a + b), count);
    }
  });
}

void Program::clamp(Columns x, float low, float high, float* out) {
  for_each_row([=](size_t row) {
    for (int i = 0; i < x.count; i += kLanes) {
      const Vec value = load_first(x.rows[row] + i, x.count - i);
      store_first(out + row * x.count + i, min(splat(high), max(splat(low), value)), x.count - i);
    }
  });
}

void Program::join(const std::vector<Columns>& parts, float* out) {
  size_t width = 0;
  for (const Columns& part : parts) width += part.count;
  for_each_row([=](size_t row) {
    float* to = out + row * width;
    for (const Columns& part : parts) to = std::copy_n(part.rows[row], part.count, to);
  });
}

void Program::pool_rows(Columns x, bool is_mean, float* out) {
  reads_spans_ = true;
  add([=, this](const Batch& batch) {
    pool_.run(batch.rows, kRowsPerTask, [&](int row) {
      const Span& span = batch.span_of(row);
      const auto [start, end] = span.joined_with(span.position(row));
      if (start != span.position(row)) return;
      const int rows = end - start, summed = is_mean ? rows : 1;
      float* pooled = out + size_t(row) * x.count;
      std::copy_n(x.rows[row], x.count, pooled);
      for (int later = 1; later < summed; later++) {
        std::transform(pooled, pooled + x.count, x.rows[row + later], pooled, std::plus{});
      }
      for (int i = 0; i < x.count; i++) pooled[i] /= float(summed);
      for (size_t later = 1; later < size_t(rows); later++) std::copy_n(pooled, x.count, pooled + later * x.count);
    });
  });
}

void Program::linear(const float* x, const Matrix& matrix, Activation activation,
                     const float* residual, float* out) {
  const size_t inputs = matrix.inputs, outputs = matrix.outputs;
  calls_.push_back([=, before = std::exchange(row_ops_, {}), this](const Batch& batch) {
    Product product{&matrix, batch.rows, {x, inputs}, {out, outputs}, activation, {residual, outputs}};
    if (!batch.slots.empty()) {
      product.x.picks = product.out.picks = product.residual.picks = by_slot_.data();
      product.slots = sorted_slots_.data();
    }
    // Adapters read the rows while they are being packed, and an empty matrix packs none.
    if (product.slots || outputs == 0) run_rows(before, batch);
    else product.before = &before;
    multiply(pool_, scratch_, {&product, 1});
  });
}

void Program::head_linear(const float* x, size_t head_size, const std::vector<Matrix>& heads,
                          float* out) {
  add([=, this](const Batch& batch) {
    std::vector<Product> products;
    for (size_t head = 0; head < heads.size(); head++) {
      const size_t outputs = heads[head].outputs;
      products.push_back({&heads[head],
                          batch.rows,
                          {x + head * head_size, heads.size() * head_size},
                          {out + head * outputs, heads.size() * outputs},
                          {},
                          {},
                          batch.slots_or_null()});
    }
    multiply(pool_, scratch_, products);
  });
}

void Program::route(const float* logits, const Router& router, float* routes) {
  for_each_row([=](size_t row) {
    router.route(logits + row * router.experts, routes + row * 2 * router.chosen);
  });
}

void Program::expert_linear(const ExpertLinear& op) {
  add([op, this](const Batch& batch) { op.run(pool_, scratch_, batch); });
}

void Program::mix(const float* outputs, const float* routes, int chosen, int width,
                  const float* residual, float* out) {
  for_each_row([=](size_t row) {
    mix_experts(outputs + row * chosen * width, routes + row * 2 * chosen, chosen, width,
                residual ? residual + row * width : nullptr, out + row * width);
  });
}

void Program::attend(const Attention& op) {
  require(!op.joins || op.in.positions.chunk >= op.in.positions.count, "joined rows go with no chunks");
  use(op.in);
  add([op, this](const Batch& batch) { op.run(pool_, scratch_, batch); });
}

void Program::index(const Indexer& op) {
  use(op.in);
  add([op, this](const Batch& batch) { op.run(pool_, scratch_, batch); });
}

void Program::convolve(const Convolve& op) {
  require(op.cache.page_floats == op.page_floats(), "a convolution's pages have the wrong size");
  use(op.cache.paging, op.kernel - 1);
  add([op, this](const Batch& batch) { op.run(pool_, batch); });
}

void Program::scan(const Scan& op) {
  require(op.cache.paging.page_size == Scan::kPageSize && op.cache.page_floats == op.page_floats(),
          "a scan's pages have the wrong size");
  use(op.cache.paging, 1);
  add([op, this](const Batch& batch) { op.run(pool_, batch); });
}

void Program::use(const Paging& paging, int reach) {
  require(paging.reach >= reach, "an op reads farther back than its page tables go");
  if (std::ranges::find(pagings_, paging) == pagings_.end()) pagings_.push_back(paging);
  reads_spans_ = true;
}

void Program::use(const AttentionInputs& in) {
  require(!in.cache.paging.is_recurrent, "attention needs all its pages");
  positions_ = std::min(positions_, in.positions.count);
  for (int pair = 0; in.positions.axes && pair < in.positions.width / 2; pair++) {
    int& bound = coordinates_.at(in.positions.axes[pair]);
    bound = std::min(bound, in.positions.rotation_count);
  }
  use(in.cache.paging, in.positions.window - 1);
}

void Program::check(const Batch& batch) const {
  require(0 <= batch.rows && batch.rows <= max_rows_, "the batch has more rows than the buffers");
  require(!reads_spans_ || int(batch.tokens.size()) == batch.rows, "these ops need spans");
  require(batch.slots.empty() || int(batch.slots.size()) == batch.rows, "each row needs a slot");
  for (const int token : batch.tokens) {
    require(0 <= token && token < vocabulary_, "a token is outside the vocabulary");
  }
  for (const Span& span : batch.spans) {
    require(0 <= span.start && span.start <= positions_ - span.rows,
            "a span is outside the model's positions");
    for (const Paging& paging : pagings_) check_table(paging, span);
    check_joined(span);
    check_coordinates(span, coordinates_);
  }
}

// Neighbouring rows share the reading of their adapter.
void Program::sort_by_slot(const std::vector<int>& slots) {
  by_slot_.resize(slots.size());
  std::iota(by_slot_.begin(), by_slot_.end(), 0);
  std::ranges::stable_sort(by_slot_, {}, [&](int row) { return slots[row]; });
  std::ranges::sort(sorted_slots_ = slots);
}

void Program::run(const Batch& batch) {
  check(batch);
  sort_by_slot(batch.slots);
  for (const auto& call : calls_) call(batch);
  run_rows(row_ops_, batch);
}

}  // namespace STANCHION_ISA
