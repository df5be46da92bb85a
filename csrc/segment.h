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
  static int floats(int size) { return kLogicalLanes + round_up(size, kLogicalLanes); }

  explicit Partial(float* at) : at_(at) {}
  float& peak() const { return at_[0]; }   // the largest score
  float& total() const { return at_[1]; }  // the sum of exp(score - peak)
  float* mix() const { return at_ + kLogicalLanes; }  // the values, summed with those weights

  void clear(int size) const {
    for (int i = 0; i < floats(size); i += kLanes) store(at_ + i, Vec{});
    peak() = -kInfinity;
  }

  void absorb(Partial next, int size) const {
    if (next.total() == 0) return;
    const bool rises = next.peak() > peak();
    const Vec decay = exp(splat(rises ? peak() - next.peak() : next.peak() - peak()));
    const Vec mine = rises ? decay : splat(1), theirs = rises ? splat(1) : decay;
    for (int i = 0; i < size; i += kLanes) {
      store(mix() + i, fma(load(next.mix() + i), theirs, load(mix() + i) * mine));
    }
    total() = next.total() * theirs[0] + total() * mine[0];
    if (rises) peak() = next.peak();
  }

 private:
  float* at_;
};

// The keys of a segment that a query sees.
struct Visible {
  int begin, end;
};

// The keys and values that one KV head holds for one segment of a sequence.
template <class T>
class Segment {
 public:
  // Queries and vectors of a register tile, for both products.
  static constexpr int kQueries = 6, kVectors = kRegisters / 8;

  // For queries that lie in one chunk, the last of them just before `end_position`.
  Segment(const Cache& cache, const Span& span, int head, int index, int end_position, int chunk)
      : key_size_(cache.key_size), value_size_(cache.value_size), page_size_(cache.page_size) {
    const int first = index * kSegment, keys = std::min(kSegment, end_position - first);
    int page = first / page_size_, slot = first % page_size_;
    int apart = (end_position - 1) / chunk - first / chunk, chunk_left = chunk - first % chunk;
    const size_t pages_ahead = ceil_div(kSegment, page_size_);
    for (int offset = 0; offset < keys; run_count_++) {
      const int count = std::min({kLanes, page_size_ - slot, keys - offset, chunk_left});
      const int later_page = span.pages[std::min(page + pages_ahead, span.pages.size() - 1)];
      runs_[run_count_] = {cache.keys<T>(span.pages[page], head) + slot,
                           cache.values<T>(span.pages[page], head) + slot * value_size_,
                           cache.keys<T>(later_page, head) + slot * key_size_,
                           offset,
                           count,
                           std::min(apart, Positions::kRotations - 1)};
      offset += count, slot += count, chunk_left -= count;
      if (slot == page_size_) page++, slot = 0;
      if (chunk_left == 0) apart--, chunk_left = chunk;
    }
    if (cache.values_in_keys) transpose_values();
  }

  // A query's other rotations follow it `rotation_stride` apart. Neither bound of `visible`
  // decreases from one query to the next. A cold pass, the first, fetches what comes next.
  template <int Queries, bool Cold>
  void attend(const float* queries, size_t rotation_stride, const Visible* visible,
              float* partials) const {
    const int stride = Partial::floats(value_size_);
    for (int q = 0; q < Queries; q++) Partial(partials + q * stride).clear(value_size_);
    alignas(64) Scores scores[Queries];
    const Run *run = runs_ + visible[0].begin / kLanes, *end = runs_ + run_count_;
    while (run < end && run->offset < visible[Queries - 1].end) {
      int vectors = std::min(kVectors, int(end - run));
      while (run[vectors - 1].rotation != run->rotation) vectors--;
      with_count<kVectors>(vectors, [&](auto n) {
        score<Queries, n(), Cold>(queries + run->rotation * rotation_stride, run, scores);
      });
      run += vectors;
    }
    for (int q = 0; q < Queries; q++) weigh(scores[q], visible[q], Partial(partials + q * stride));
    // A hidden value is never loaded: it may be stale, and zero times NaN is NaN. So the queries
    // go together over the keys that all of them see, and alone before and after.
    const int shared_begin = visible[Queries - 1].begin;
    const int shared_end = std::max(shared_begin, visible[0].end);
    for (int q = 0; q < Queries; q++) {
      const int stop = std::min(shared_begin, visible[q].end);
      mix<1, false>(scores + q, visible[q].begin, stop, partials + q * stride);
    }
    mix<Queries, Cold>(scores, shared_begin, shared_end, partials);
    for (int q = 0; q < Queries; q++) {
      mix<1, false>(scores + q, shared_end, visible[q].end, partials + q * stride);
    }
  }

 private:
  using Scores = float[kSegment + kLogicalLanes];

  // Up to a vector of consecutive positions within one page and one chunk.
  struct Run {
    const T* keys;
    const T* values;
    const T* later_keys;  // in the next segment, to prefetch
    int offset;
    int count;
    int rotation;
  };

  // Copies the start of each key to where `mix` can read it by position.
  void transpose_values() {
    thread_local Scratch scratch;
    T* all = reinterpret_cast<T*>(scratch.floats(size_t(kSegment) * value_size_ + kLanes));
    for (Run* run = runs_; run < runs_ + run_count_; run++) {
      T* values = all + run->offset * value_size_;
      run->values = values;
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
  STANCHION_KERNEL void score(const float* queries, const Run* runs, Scores* scores) const {
    Vec totals[Queries][Vectors] = {};
    const T* starts[Vectors];
    STANCHION_UNROLL for (int v = 0; v < Vectors; v++) starts[v] = runs[v].keys;
    for (size_t i = 0, size = key_size_, stride = page_size_; i < size; i++) {
      Vec keys[Vectors];
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
        keys[v] = load(starts[v] + i * stride);
        if (Cold) prefetch(starts[v] + (i + size) * stride);  // the page's values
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
  STANCHION_INLINE void mix(const Scores* weights, int begin, int end, float* partials) const {
    for (int column = 0; begin < end && column < value_size_; column += kVectors * kLanes) {
      with_count<kVectors>(ceil_div(value_size_ - column, kLanes), [&](auto vectors) {
        mix_columns<Queries, vectors(), Cold>(weights, begin, end, column, partials);
      });
    }
  }

  template <int Queries, int Vectors, bool Cold>
  STANCHION_KERNEL void mix_columns(const Scores* weights, int begin, int end, int column,
                                    float* partials) const {
    const int size = value_size_, stride = Partial::floats(size);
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
          if (Cold && v * kLanes * sizeof(T) % 64 == 0) prefetch(run->later_keys + at + v * kLanes);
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

  int key_size_, value_size_, page_size_;
  int run_count_ = 0;
  Run runs_[kSegment];
};

}  // namespace STANCHION_ISA
