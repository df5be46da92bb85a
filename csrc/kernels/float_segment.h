// Attention over one segment of a cache of floats.
#pragma once

#include "runs.h"
#include "scratch.h"

namespace STANCHION_ISA {

template <class T>
class FloatSegment : Runs<T> {
  using typename Runs<T>::Run;
  using Runs<T>::kVectors, Runs<T>::key_size_, Runs<T>::value_size_, Runs<T>::runs_, Runs<T>::run_count_;
  using Runs<T>::lookahead_;

 public:
  using Runs<T>::kQueries, Runs<T>::cold_passes;

  explicit FloatSegment(const Segment& segment) : Runs<T>(segment), page_size_(segment.cache.paging.page_size) {
    const Cache cache = segment.cache;
    this->cut(segment, [&](const Run& run, int page, int slot) {
      point(values_ + run.offset, cache.values<T>(page, segment.own.head) + slot * value_size_, value_size_);
    });
    if (cache.values_in_keys) transpose_values();
  }

  template <int Queries, bool Cold>
  void attend(const Query* queries, size_t rotation_stride) {
    const Visible first = queries[0].visible, last = queries[Queries - 1].visible;
    for (int q = 0; q < Queries; q++) Partial(queries[q].partial).clear(value_size_);
    alignas(64) Scores scores[Queries];
    score_keys<Queries, Cold>(queries, rotation_stride, {first.begin, last.end}, scores);
    for (int q = 0; q < Queries; q++) weigh(scores[q], queries[q].visible, Partial(queries[q].partial));
    // A hidden value is never loaded: it may be stale, and zero times NaN is NaN. So the queries
    // go together over the keys that all of them see, and alone before and after.
    const int shared_end = std::max(last.begin, first.end);
    for (int q = 0; q < Queries; q++) {
      const Visible own = queries[q].visible;
      mix<1, false>(queries + q, scores + q, own.begin, std::min(last.begin, own.end));
    }
    mix<Queries, Cold>(queries, scores, last.begin, shared_end);
    for (int q = 0; q < Queries; q++) mix<1, false>(queries + q, scores + q, shared_end, queries[q].visible.end);
  }

  // Scores outside `keys` may be written too, with anything.
  template <int Queries, bool Cold>
  STANCHION_INLINE void score_keys(const Query* queries, size_t rotation_stride, Visible keys, Scores* scores) {
    this->in_tiles(keys, [&](auto vectors, const Run* run) {
      score<Queries, vectors(), Cold>(queries, run->rotation * rotation_stride, run, scores);
    });
  }

 private:
  // A whole vector's worth, which is quicker than counting. The next run overwrites the excess.
  static STANCHION_INLINE void point(const T** rows, const T* first, size_t stride) {
    STANCHION_UNROLL for (int i = 0; i < kLanes; i++) rows[i] = first + i * stride;
  }

  // Copies the start of each key to where `mix` can read it by position.
  void transpose_values() {
    thread_local Scratch scratch;
    T* all = reinterpret_cast<T*>(scratch.floats(size_t(kSegment) * value_size_ + kLanes));
    for (Run* run = runs_; run < runs_ + run_count_; run++) {
      T* values = all + run->offset * value_size_;
      point(values_ + run->offset, values, value_size_);
      for (int column = 0; column < value_size_; column += kLanes) {
        Vec square[kLanes];
        STANCHION_UNROLL for (int i = 0; i < kLanes; i++) {
          square[i] = load(run->keys + size_t(std::min(column + i, value_size_ - 1)) * page_size_);
        }
        transpose(square);
        for (int key = 0; key < run->count; key++) {
          store_first(values + key * value_size_ + column, square[key], value_size_ - column);
        }
      }
    }
  }

  template <int Queries, int Vectors, bool Cold>
  STANCHION_KERNEL void score(const Query* queries, size_t rotation, const Run* runs, Scores* scores) {
    Vec totals[Queries][Vectors] = {};
    const size_t stride = page_size_, block = key_size_ * stride;
    Lookahead lookahead = lookahead_;
    for (size_t i = rotation, at = 0; at < block; i++, at += stride) {
      Vec keys[Vectors];
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) keys[v] = load(runs[v].keys + at);
      if (Cold) lookahead.fetch<Vectors * kLanes * sizeof(T)>();
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        const Vec query = splat(queries[q].factors[i]);
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) totals[q][v] = fma(query, keys[v], totals[q][v]);
      }
    }
    if (Cold) lookahead_.go_on_from(lookahead);
    // In run order, so that a short run's spare lanes are overwritten by the next.
    STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        store(scores[q] + runs[v].offset, totals[q][v]);
      }
    }
  }

  // Leaves the weights in `scores`.
  static STANCHION_KERNEL void weigh(float* scores, Visible visible, Partial partial) {
    if (visible.begin >= visible.end) return;
    const int padded = round_up(visible.end, kLanes);
    std::fill_n(scores, visible.begin, -kInfinity);
    if (padded > visible.end) store(scores + visible.end, splat(-kInfinity));
    const float peak = partial.peak() = maximum(scores, padded);
    partial.total() = sum(padded, [&](int i) {
      const Vec weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      return weights;
    });
  }

  template <int Queries, bool Cold>
  STANCHION_INLINE void mix(const Query* queries, const Scores* weights, int begin, int end) {
    for (int column = 0; begin < end && column < value_size_; column += kVectors * kLanes) {
      with_count<kVectors>(ceil_div(value_size_ - column, kLanes), [&](auto vectors) {
        mix_columns<Queries, vectors(), Cold>(queries, weights, begin, end, column);
      });
    }
  }

  template <int Queries, int Vectors, bool Cold>
  STANCHION_KERNEL void mix_columns(const Query* queries, const Scores* weights, int begin, int end, int column) {
    Vec totals[Queries][Vectors];
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
        totals[q][v] = load(Partial(queries[q].partial).mix() + column + v * kLanes);
      }
    }
    Lookahead lookahead = lookahead_;
    for (ptrdiff_t key = begin; key < end; key++) {
      Vec values[Vectors];
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) values[v] = load(values_[key] + column + v * kLanes);
      if (Cold) lookahead.fetch<Vectors * kLanes * sizeof(T)>();
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        const Vec weight = splat(weights[q][key]);
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) totals[q][v] = fma(weight, values[v], totals[q][v]);
      }
    }
    if (Cold) lookahead_.go_on_from(lookahead);
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
        store(Partial(queries[q].partial).mix() + column + v * kLanes, totals[q][v]);
      }
    }
  }

  const int page_size_;
  const T* values_[kSegment + kLanes];
};

}  // namespace STANCHION_ISA
