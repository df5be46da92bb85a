#include "program.h"

namespace STANCHION_ISA {
namespace {

constexpr int kRowsPerTask = 8;

template <class Body>
void for_each_row(Pool& pool, const Batch& batch, int rows_per_task, Body body) {
  const int rows = batch.rows();
  pool.run(ceil_div(rows, rows_per_task), [&](int task) {
    const size_t end = std::min(rows, (task + 1) * rows_per_task);
    for (size_t row = task * rows_per_task; row < end; row++) body(row);
  });
}

}  // namespace

void Program::embed(const Matrix& table, float* out) {
  vocabulary_ = std::min(vocabulary_, table.outputs);
  calls_.push_back([=, this](const Batch& batch) {
    for_each_row(pool_, batch, 1, [&](size_t row) {
      table.read_row(batch.tokens[row], out + row * table.inputs);
    });
  });
}

void Program::norm(const float* x, const Norm& norm, float* out) {
  calls_.push_back([=, this](const Batch& batch) {
    for_each_row(pool_, batch, kRowsPerTask, [&](size_t row) {
      norm.apply(x + row * norm.width, out + row * norm.width);
    });
  });
}

void Program::linear(const float* x, const Matrix& matrix, const float* residual, float* out) {
  const size_t inputs = matrix.inputs, outputs = matrix.outputs;
  calls_.push_back([=, this](const Batch& batch) {
    const Product product{&matrix, batch.rows(), {x, inputs}, {out, outputs}, {residual, outputs}};
    multiply(pool_, scratch_, {&product, 1});
  });
}

void Program::head_linear(const float* x, size_t head_size, const std::vector<Matrix>& heads,
                          float* out) {
  calls_.push_back([=, this](const Batch& batch) {
    std::vector<Product> products;
    for (size_t head = 0; head < heads.size(); head++) {
      const size_t outputs = heads[head].outputs;
      products.push_back({&heads[head],
                          batch.rows(),
                          {x + head * head_size, heads.size() * head_size},
                          {out + head * outputs, heads.size() * outputs}});
    }
    multiply(pool_, scratch_, products);
  });
}

void Program::route(const float* logits, const Router& router, float* routes) {
  calls_.push_back([=, this](const Batch& batch) {
    for_each_row(pool_, batch, kRowsPerTask, [&](size_t row) {
      router.route(logits + row * router.experts, routes + row * 2 * router.chosen);
    });
  });
}

void Program::expert_linear(const ExpertLinear& op) {
  calls_.push_back([op, this](const Batch& batch) { op.run(pool_, scratch_, batch.rows()); });
}

void Program::mix(const float* outputs, const float* routes, int chosen, int width,
                  const float* residual, float* out) {
  calls_.push_back([=, this](const Batch& batch) {
    for_each_row(pool_, batch, kRowsPerTask, [&](size_t row) {
      mix_experts(outputs + row * chosen * width, routes + row * 2 * chosen, chosen, width,
                  residual + row * width, out + row * width);
    });
  });
}

void Program::attend(const Attention& op) {
  positions_ = std::min(positions_, op.positions.count);
  require(pages_ == 0 || (op.cache.pages == pages_ && op.cache.page_size == page_size_),
          "every layer must have the same pages");
  pages_ = op.cache.pages, page_size_ = op.cache.page_size;
  calls_.push_back([op, this](const Batch& batch) { op.run(pool_, scratch_, batch); });
}

void Program::check(const Batch& batch) const {
  require(batch.rows() <= max_rows_, "the batch has more rows than the buffers");
  for (const int token : batch.tokens) {
    require(0 <= token && token < vocabulary_, "a token is outside the vocabulary");
  }
  for (const Span& span : batch.spans) {
    require(0 <= span.start && span.start <= positions_ - span.rows,
            "a span is outside the model's positions");
    if (pages_ == 0) continue;  // no op reads a page
    require(size_t(span.start + span.rows) <= span.pages.size() * page_size_,
            "a span's pages do not cover it");
    for (const int page : span.pages) {
      require(0 <= page && page < pages_, "a page is outside the cache");
    }
  }
}

void Program::run(const Batch& batch) {
  check(batch);
  for (const auto& call : calls_) call(batch);
}

}  // namespace STANCHION_ISA
