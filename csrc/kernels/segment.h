// Attention over one segment of keys, and the merge of such results.
//
// Segments are fixed by absolute position and merged left to right. A query's result therefore
// does not depend on the page size, on its neighbours, or on which thread took which segment.
#pragma once

#include <optional>
#include <ranges>
#include <span>

#include "heads.h"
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

struct Query {
  const float* factors;  // its other rotations follow, a stride apart
  Visible visible;
  float* partial;
};

// One segment of one KV head of a sequence.
struct Stretch {
  PageTable table;
  int head, index;

  // Their places in the table. There is at least one, even if the segment lies outside it.
  auto pages(const Cache& cache) const {
    const int size = cache.paging.page_size, first = std::clamp(index * kSegment / size, table.first, table.end - 1);
    return std::views::iota(first, std::clamp(ceil_div((index + 1) * kSegment, size), first + 1, table.end));
  }
};

// The keys and values of a segment, for queries that lie in one chunk and see no positions outside
// [begin, end). The last of them is at end - 1. No page before that of `begin` is looked up.
struct Segment {
  Cache cache;
  Stretch own;
  std::optional<Stretch> next;  // to fetch meanwhile
  int begin, end, chunk;
  bool is_swept = false;  // see lookahead.h

  // Neither bound of what they see decreases from one query to the next.
  void attend(std::span<const Query> queries, size_t rotation_stride) const {
    cache.is_int16() ? attend_int16(queries, rotation_stride) : attend_floats(queries, rotation_stride);
  }

 private:
  void attend_floats(std::span<const Query> queries, size_t rotation_stride) const;
  void attend_int16(std::span<const Query> queries, size_t rotation_stride) const;
};

}  // namespace STANCHION_ISA
