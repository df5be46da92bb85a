// Where the sums of some rows and one panel go: through scales, bias, adapters and activation to their rows.
#pragma once

#include "plan.h"

namespace STANCHION_ISA {

class Outputs {
 public:
  Outputs(const Plan& plan, int panel, int first_row, int height)
      : plan_(plan), product_(plan.product), matrix_(*product_.matrix), panel_(panel), first_row_(first_row), height_(height),
        first_(panel * matrix_.outputs_per_panel()), sides_(matrix_.gated || first_ + kLanes < matrix_.outputs ? 2 : 1) {}

  // What `finish` will touch for some of its rows, which arrives while their tile is multiplied.
  STANCHION_INLINE void fetch(int first_row, int end_row) const {
    if (matrix_.is_int16()) prefetch<1>(matrix_.header(panel_), sizeof(Int16Header));
    for (int row = first_row; row < end_row; row++) {
      prefetch_to_write(product_.out[row] + first_, matrix_.outputs_per_panel());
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
    Int16Header scales = matrix_.is_int16() ? load_as<Int16Header>(matrix_.header(panel_)) : Int16Header{splat(1), splat(1)};
    if (matrix_.factors || matrix_.bias || plan_.ranks) adjust(sums, std::exchange(scales, {splat(1), splat(1)}));
    if (plan_.ranks) add_deltas(sums, scratch);
    product_.activation.with_fixed_kind([&](const Activation activation) __attribute__((always_inline)) {
      if (matrix_.gated) write<true>(sums, scales, activation);
      else write<false>(sums, scales, activation);
    });
  }

 private:
  int half(int side) const { return matrix_.gated ? side : 0; }
  int column(int side) const { return matrix_.gated ? first_ : first_ + side * kLanes; }

  STANCHION_KERNEL void adjust(Vec (*__restrict sums)[2], const Int16Header& scales) const {
    for (int side = 0; side < sides_; side++) {
      const int stored_row = half(side) * matrix_.outputs + column(side), count = matrix_.outputs - column(side);
      const Vec factors = matrix_.factors ? load_first(matrix_.factors + stored_row, count) : splat(1);
      const Vec bias = matrix_.bias ? load_first(matrix_.bias + stored_row, count) : splat(-0.0f);  // changes no value
      for (int i = 0; i < height_; i++) sums[i][side] = sums[i][side] * scales[side] * factors + bias;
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

  // One pass, so that the arithmetic goes on while the stores wait for their lines.
  template <bool Gated>
  STANCHION_INLINE void write(const Vec (*sums)[2], const Int16Header scales, const Activation activation) const {
    const RowView<float> out = product_.out;
    const RowView<const float> residual = product_.residual;
    const int first = first_, count = std::min(matrix_.outputs - first, matrix_.outputs_per_panel());
    for (int row = first_row_, end = row + height_; row < end; row++, sums++) {
      float* to = out[row] + first;
      const float* added = residual.data ? residual[row] + first : nullptr;
      const Vec own[2] = {(*sums)[0] * scales[0], (*sums)[1] * scales[1]};
      STANCHION_UNROLL for (int side = 0; side < (Gated ? 1 : 2); side++) {
        const int at = side * kLanes;
        const Vec value = Gated ? activation.gate(own[0], own[1]) : activation(own[side]);
        if (at < count) store_first(to + at, added ? value + load_first(added + at, count - at) : value, count - at);
      }
    }
  }

  const Plan& plan_;
  const Product& product_;
  const Matrix& matrix_;
  const int panel_, first_row_, height_, first_, sides_;
};

}  // namespace STANCHION_ISA
