// Two ways in which attention gets its pages from memory ahead of their use.
#pragma once

#include "cores.h"
#include "segment.h"

namespace STANCHION_ISA {

// Fetches the pages of the next segment, at the pace at which this one is read.
//
// It takes a little of each page in turn, since a core reads several streams faster than one.
class Lookahead {
 public:
  // `pages` has room for kSegment + 1, and outlives this.
  Lookahead(const Cache& cache, const std::optional<Stretch>& next, const uint8_t** pages)
      : first_(pages), page_(pages), bytes_(next ? cache.head_bytes() : 0) {
    if (next) {
      for (const int index : next->pages(cache)) *pages++ = cache.keys<uint8_t>(next->table[index], next->head);
    }
    *pages = nullptr;
  }

  // Returns how many of the segment's first passes are to fetch. A wide Zen drops the requests that it has no room for.
  int spread_over(int passes) {
    if (is_wide_zen()) halvings_ = std::min(kMostHalvings, int(std::bit_width(unsigned(passes))) - 1);
    return bytes_ ? 1 << halvings_ : 0;
  }

  // Only in those passes, so never without pages.
  template <size_t Bytes>
  STANCHION_INLINE void fetch() {
    const size_t bytes = kLanes == 16 ? Bytes >> halvings_ : Bytes;
    if (offset_ < bytes_) {
      STANCHION_UNROLL for (size_t line = 0; line < Bytes; line += 64) {
        if (line > 0 && line >= bytes) break;
        kIsIntel ? prefetch<1>(*page_ + offset_ + line) : prefetch(*page_ + offset_ + line);
      }
    }
    if (!*++page_) page_ = first_, offset_ += bytes;
  }

 private:
  static constexpr int kMostHalvings = 2;

  const uint8_t *const *first_, *const *page_;
  size_t bytes_, offset_ = 0;
  int halvings_ = 0;
};

// Loads some consecutive heads of a segment, in the order in which they lie.
//
// Prefetch instructions bring a wide Zen about 20 GB/s. Its own prefetcher makes that 35, but only behind
// a long run of loads. That repays the pause in computing.
inline void sweep(const Cache& cache, const Stretch& first, int heads) {
  const size_t bytes = heads * cache.head_bytes(), ahead = std::min<size_t>(bytes, 8192);
  const auto pages = first.pages(cache);
  for (const int index : pages) {
    const uint8_t* own = cache.keys<uint8_t>(first.table[index], first.head);
    const uint8_t* later = cache.keys<uint8_t>(first.table[std::min(index + 1, pages.back())], first.head);
    for (size_t at = 0; at < bytes; at += 64) {
      prefetch<1>(at + ahead < bytes ? own + at + ahead : later + (at + ahead - bytes));
      (void)*static_cast<const volatile uint8_t*>(own + at);
    }
  }
}

}  // namespace STANCHION_ISA
