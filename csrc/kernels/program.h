#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <stdexcept>

#include "attention.h"
#include "experts.h"
#include "recurrent.h"

namespace STANCHION_ISA {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Consecutive columns of a buffer.
struct Columns {
  RowView<const float> rows;
  int count;
};

// A recorded list of kernel calls over fixed buffers. It checks each batch against those
// buffers before it runs, so a wrong step raises and never writes out of bounds.
class Program {
 public:
  Program(Pool& pool, int max_rows) : pool_(pool), max_rows_(max_rows) {}

  int max_rows() const { return max_rows_; }

  // The matrix holds a table's rows from `first` on. The table's other rows read as zeros.
  // A row is chosen by its coordinate on `axis`, or with none by its token.
  void embed(const Matrix& held, int first, int table_rows, std::optional<int> axis, float* out);
  void norm(const float* x, int heads, const Norm& norm, float* out);
  // `y` is as wide as `x`, or has one column. With a stride of 0, one row of it meets all.
  void combine(Columns x, Columns y, bool multiplies, Activation activation, float* out);
  void clamp(Columns x, float low, float high, float* out);
  void join(const std::vector<Columns>& parts, float* out);
  // Each row of a joined range becomes the range's mean, or its first row.
  void pool_rows(Columns x, bool is_mean, float* out);
  void linear(const float* x, const Matrix& matrix, Activation activation, const float* residual,
              float* out);
  // Matrix h reads the start of head h of `x`, whose heads are `head_size` wide.
  void head_linear(const float* x, size_t head_size, const std::vector<Matrix>& heads, float* out);
  void attend(const Attention& op);
  void index(const Indexer& op);
  void convolve(const Convolve& op);
  void scan(const Scan& op);
  void route(const float* logits, const Router& router, float* routes);
  void expert_linear(const ExpertLinear& op);
  void mix(const float* outputs, const float* routes, int chosen, int width, const float* residual,
           float* out);

  void run(const Batch& batch);

 private:
  static constexpr int kUnbounded = std::numeric_limits<int>::max();

  using Call = std::function<void(const Batch&)>;

  void add(Call call);
  void for_each_row(std::function<void(size_t)> op);
  void run_rows(const RowOps& ops, const Batch& batch) const;
  void use(const Paging& paging, int reach);
  void use(const AttentionInputs& in);
  void check(const Batch& batch) const;
  void sort_by_slot(const std::vector<int>& slots);

  Pool& pool_;
  const int max_rows_;
  int vocabulary_ = kUnbounded, positions_ = kUnbounded;
  Coordinates coordinates_{kUnbounded, kUnbounded, kUnbounded};
  bool reads_spans_ = false;
  std::vector<Paging> pagings_;
  std::vector<int> by_slot_, sorted_slots_;  // the rows of the batch in hand, and their slots
  Scratch scratch_;
  std::vector<Call> calls_;
  RowOps row_ops_;  // since the last call. They run as one job, or within the next matmul
};

}  // namespace STANCHION_ISA
