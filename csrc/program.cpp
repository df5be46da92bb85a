#include "program.h"

#include "norm.h"

namespace STANCHION_ISA {
namespace {

template <class Body>
void for_each_row(Pool& pool, const Batch& batch, int rows_per_task, Body body) {
  const int rows = int(batch.tokens.size());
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

void Program::norm(const float* x, const float* weight, int width, float epsilon, float* out) {
  calls_.push_back([=, this](const Batch& batch) {
    for_each_row(pool_, batch, 8, [&](size_t row) {
      rms_norm(x + row * width, weight, width, epsilon, out + row * width);
    });
  });
}

void Program::linear(const Linear& op) {
  calls_.push_back([op, this](const Batch& batch) {
    op.run(pool_, scratch_, int(batch.tokens.size()));
  });
}

void Program::attend(const Attention& op, int positions) {
  positions_ = std::min(positions_, positions);
  require(pages_ == 0 || (op.cache.pages == pages_ && op.cache.page_size == page_size_),
          "every layer must have the same pages");
  pages_ = op.cache.pages, page_size_ = op.cache.page_size;
  calls_.push_back([op, this](const Batch& batch) { op.run(pool_, scratch_, batch); });
}

void Program::check(const Batch& batch) const {
  require(int(batch.tokens.size()) <= max_rows_, "the batch has more rows than the buffers");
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
