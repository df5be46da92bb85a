#pragma once

#include "lookahead.h"

namespace STANCHION_ISA {

using Scores = float[kSegment + kLogicalLanes];

// A segment's keys, cut into runs: up to a vector of consecutive positions, in one page and one chunk.
template <class T>
class Runs {
 public:
  // Queries and vectors of a register tile, for both products.
  static constexpr int kQueries = 6, kVectors = kRegisters / 8;

  Runs(const Runs&) = delete;  // its lookahead points into it

  int cold_passes(int passes) { return lookahead_.spread_over(passes); }

 protected:
  struct Run {
    const T* keys;
    int offset;
    int count;
    int rotation;
  };

  explicit Runs(const Segment& segment)
      : key_size_(segment.cache.key_size), value_size_(segment.cache.value_size),
        lookahead_(segment, next_pages_) {}

  // Calls visit(run, its page, its first slot).
  template <class Visit>
  STANCHION_INLINE void cut(const Segment& segment, Visit visit) {
    const auto [cache, own, next, begin, end, chunk, is_swept] = segment;
    const int page_size = cache.paging.page_size;
    const int first = std::max(own.index * kSegment, begin - begin % page_size % kLanes);
    const int keys = std::min(kSegment, end - own.index * kSegment);
    int page = first / page_size, slot = first % page_size;
    int apart = (end - 1) / chunk - first / chunk, chunk_left = chunk - first % chunk;
    for (int offset = first % kSegment; offset < keys; run_count_++) {
      const int count = std::min({kLanes, page_size - slot, keys - offset, chunk_left});
      runs_[run_count_] = {cache.keys<T>(own.table[page], own.head) + slot, offset, count,
                           std::min(apart, Positions::kRotations - 1)};
      visit(runs_[run_count_], own.table[page], slot);
      offset += count, slot += count, chunk_left -= count;
      if (slot == page_size) page++, slot = 0;
      if (chunk_left == 0) apart--, chunk_left = chunk;
    }
  }

  // The run that holds a key, or the last one.
  const Run* run_at(int key) const {
    const Run* run = runs_ + std::min((key - runs_[0].offset) / kLanes, run_count_ - 1);
    while (run + 1 < runs_ + run_count_ && run[1].offset <= key) run++;
    return run;
  }

  // Calls body(count, first) for runs that cover `keys`, a few of one rotation at a time.
  template <class Body>
  STANCHION_INLINE void in_tiles(Visible keys, Body body) const {
    const Run *run = run_at(keys.begin), *end = run_at(std::max(keys.begin, keys.end - 1)) + 1;
    while (run < end) {
      int vectors = std::min(kVectors, int(end - run));
      while (run[vectors - 1].rotation != run->rotation) vectors--;
      with_count<kVectors>(vectors, [&](auto count) { body(count, run); });
      run += vectors;
    }
  }

  const int key_size_, value_size_;
  int run_count_ = 0;
  Run runs_[kSegment];
  const uint8_t* next_pages_[kSegment + 1];
  Lookahead lookahead_;  // an inner loop works on a copy, which can stay in registers
};

// A register tile of queries at a time. A cold pass also fetches what comes next.
template <class Kernel>
void attend_in_tiles(Kernel&& kernel, std::span<const Query> queries, size_t rotation_stride) {
  const int count = int(queries.size()), cold = kernel.cold_passes(ceil_div(count, kernel.kQueries));
  for (int first = 0; first < count; first += kernel.kQueries) {
    with_count<Kernel::kQueries>(count - first, [&](auto n) {
      if (first < cold * kernel.kQueries) kernel.template attend<n(), true>(&queries[first], rotation_stride);
      else kernel.template attend<n(), false>(&queries[first], rotation_stride);
    });
  }
}

}  // namespace STANCHION_ISA
