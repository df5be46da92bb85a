#pragma once

#include <functional>
#include <limits>
#include <stdexcept>

#include "attention.h"
#include "experts.h"

namespace STANCHION_ISA {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A recorded list of kernel calls over fixed buffers. It checks each batch against those
// buffers before it runs, so a wrong step raises and never writes out of bounds.
class Program {
 public:
  Program(Pool& pool, int max_rows) : pool_(pool), max_rows_(max_rows) {}

  int max_rows() const { return max_rows_; }

  void embed(const Matrix& table, float* out);
  void norm(const float* x, const Norm& norm, float* out);
  void linear(const float* x, const Matrix& matrix, const float* residual, float* out);
  // Matrix h reads the start of head h of `x`, whose heads are `head_size` wide.
  void head_linear(const float* x, size_t head_size, const std::vector<Matrix>& heads, float* out);
  void attend(const Attention& op);
  void route(const float* logits, const Router& router, float* routes);
  void expert_linear(const ExpertLinear& op);
  void mix(const float* outputs, const float* routes, int chosen, int width, const float* residual,
           float* out);

  void run(const Batch& batch);

 private:
  void check(const Batch& batch) const;

  Pool& pool_;
  const int max_rows_;
  int vocabulary_ = std::numeric_limits<int>::max();
  int positions_ = std::numeric_limits<int>::max();
  int pages_ = 0, page_size_ = 0;
  Scratch scratch_;
  std::vector<std::function<void(const Batch&)>> calls_;
};

}  // namespace STANCHION_ISA
