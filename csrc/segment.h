// Attention over one segment of keys, and the merge of such results.
//
// Segments are fixed by absolute position and merged left to right. A query's result therefore
// does not depend on the page size, on its neighbours, or on which thread took which segment.
#pragma once

#include "attention.h"
#include "numerics.h"

namespace STANCHION_ISA {

constexpr int kSegment = 256;

// A query's unnormalised result over some keys, as a view of floats.
class Partial {
 public:
  static int floats(int head_size) { return kLogicalLanes + round_up(head_size, kLogicalLanes); }

  explicit Partial(float* at) : at_(at) {}
  float& peak() const { return at_[0]; }   // the largest score
  float& total() const { return at_[1]; }  // the sum of exp(score - peak)
  float* mix() const { return at_ + kLogicalLanes; }  // the values, summed with those weights

  void clear(int head_size) const {
    for (int i = 0; i < floats(head_size); i += kLanes) store(at_ + i, Vec{});
    peak() = -kInfinity;
  }

  void absorb(Partial next, int head_size) const {
    if (next.total() == 0) return;
    const bool rises = next.peak() > peak();
    const Vec decay = exp(splat(rises ? peak() - next.peak() : next.peak() - peak()));
    const Vec mine = rises ? decay : splat(1), theirs = rises ? splat(1) : decay;
    for (int i = 0; i < head_size; i += kLanes) {
      store(mix() + i, fma(load(next.mix() + i), theirs, load(mix() + i) * mine));
    }
    total() = next.total() * theirs[0] + total() * mine[0];
    if (rises) peak() = next.peak();
  }

 private:
  float* at_;
};

// The keys and values that one KV head holds for one segment of a sequence.
template <class T>
class Segment {
 public:
  // Queries and vectors of a register tile, for both products.
  static constexpr int kQueries = 6, kVectors = kRegisters / 8;

  Segment(const Cache& cache, const Span& span, int head, int index, int end_position)
      : size_(cache.head_size), page_size_(cache.page_size) {
    const int first = index * kSegment, keys = std::min(kSegment, end_position - first);
    int page = first / page_size_, slot = first % page_size_;
    const size_t pages_ahead = ceil_div(kSegment, page_size_);
    for (int offset = 0; offset < keys; run_count_++) {
      const int count = std::min({kLanes, page_size_ - slot, keys - offset});
      const int later_page = span.pages[std::min(page + pages_ahead, span.pages.size() - 1)];
      runs_[run_count_] = {cache.keys<T>(span.pages[page], head) + slot,
                           cache.values<T>(span.pages[page], head) + slot * size_,
                           cache.keys<T>(later_page, head) + slot * size_, offset, count};
      offset += count, slot += count;
      if (slot == page_size_) page++, slot = 0;
    }
  }

  // Query q sees the segment's first visible[q] keys; `visible` does not decrease.
  template <int Queries>
  void attend(const float* queries, const int* visible, float* partials) const {
    const int stride = Partial::floats(size_);
    for (int q = 0; q < Queries; q++) Partial(partials + q * stride).clear(size_);
    alignas(64) Scores scores[Queries];
    for (int run = 0; run < run_count_ && runs_[run].offset < visible[Queries - 1];) {
      const int vectors = std::min(kVectors, run_count_ - run);
      with_count<kVectors>(vectors, [&](auto n) { score<Queries, n()>(queries, run, scores); });
      run += vectors;
    }
    for (int q = 0; q < Queries; q++) weigh(scores[q], visible[q], Partial(partials + q * stride));
    // A hidden value is never loaded: it may be stale, and zero times NaN is NaN.
    mix<Queries>(scores, 0, visible[0], partials);
    for (int q = 1; q < Queries; q++) {
      if (visible[q] > visible[0]) mix<1>(scores + q, visible[0], visible[q], partials + q * stride);
    }
  }

 private:
  using Scores = float[kSegment + kLogicalLanes];

  // Up to a vector of consecutive positions within one page.
  struct Run {
    const T* keys;
    const T* values;
    const T* later_keys;  // in the next segment, to prefetch
    int offset;
    int count;
  };

  template <int Queries, int Vectors>
  void score(const float* queries, int first_run, Scores* scores) const {
    const Run* runs = runs_ + first_run;
    Vec totals[Queries][Vectors] = {};
    for (size_t i = 0, size = size_, stride = page_size_; i < size; i++) {
      Vec keys[Vectors];
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) keys[v] = load(runs[v].keys + i * stride);
      if (i * kLanes * sizeof(T) % 64 == 0) {
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) prefetch(runs[v].values + i * kLanes);
      }
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        const Vec query = splat(queries[q * size + i]);
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
          totals[q][v] = fma(query, keys[v], totals[q][v]);
        }
      }
    }
    // In run order, so that a short run's spare lanes are overwritten by the next.
    STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        store(scores[q] + runs[v].offset, totals[q][v]);
      }
    }
  }

  static void weigh(float* scores, int visible, Partial partial) {
    if (visible == 0) return;
    const int padded = round_up(visible, kLanes);
    if (padded > visible) store(scores + visible, splat(-kInfinity));
    const float peak = partial.peak() = maximum(scores, padded);
    partial.total() = sum(padded, [&](int i) {
      const Vec weights = exp(load(scores + i) - peak);
      store(scores + i, weights);
      return weights;
    });
  }

  template <int Queries>
  void mix(const Scores* weights, int begin, int end, float* partials) const {
    for (int column = 0; column < size_; column += kVectors * kLanes) {
      with_count<kVectors>(ceil_div(size_ - column, kLanes), [&](auto vectors) {
        mix_columns<Queries, vectors()>(weights, begin, end, column, partials);
      });
    }
  }

  template <int Queries, int Vectors>
  void mix_columns(const Scores* weights, int begin, int end, int column, float* partials) const {
    const int size = size_, stride = Partial::floats(size);
    float* out = Partial(partials).mix() + column;
    Vec totals[Queries][Vectors];
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
        totals[q][v] = load(out + q * stride + v * kLanes);
      }
    }
    for (const Run* run = runs_ + begin / kLanes; run < runs_ + run_count_; run++) {
      if (run->offset >= end) break;
      const int stop = std::min(end, run->offset + run->count);
      for (int key = std::max(begin, run->offset); key < stop; key++) {
        const int at = (key - run->offset) * size + column;
        Vec values[Vectors];
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
          values[v] = load(run->values + at + v * kLanes);
          if (v * kLanes * sizeof(T) % 64 == 0) prefetch(run->later_keys + at + v * kLanes);
        }
        STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
          const Vec weight = splat(weights[q][key]);
          STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
            totals[q][v] = fma(weight, values[v], totals[q][v]);
          }
        }
      }
    }
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
        store(out + q * stride + v * kLanes, totals[q][v]);
      }
    }
  }

  int size_, page_size_;
  int run_count_ = 0;
  Run runs_[kSegment];
};

}  // namespace STANCHION_ISA
