// Two ways in which attention gets its pages from memory ahead of their use.
#pragma once

#include "cores.h"
#include "segment.h"

namespace STANCHION_ISA {

// Fetches the pages of the next segment, at the pace at which this one is read.
//
// It takes a little of each page in turn, since a core reads several streams faster than one. A wide Zen
// gains nothing from that, so if it has few queries to hide the wait, it takes the pages in order.
class Lookahead {
 public:
  // `pages` has room for kSegment + 1, and outlives this.
  Lookahead(const Segment& segment, const uint8_t** pages)
      : first_(pages), page_(pages), bytes_(segment.next ? segment.cache.head_bytes() : 0),
        halvings_(segment.is_swept ? kMostHalvings : 0), is_in_order_(segment.is_swept) {
    if (const auto& next = segment.next) {
      for (const int index : next->pages(segment.cache)) *pages++ = segment.cache.keys<uint8_t>(next->table[index], next->head);
    }
    *pages = nullptr;
  }

  // Returns how many of the segment's first passes are to fetch. A wide Zen drops the requests that it has no room for.
  int spread_over(int passes) {
    if (!bytes_) return 0;
    if (!is_wide_zen() || is_in_order_) return 1;
    is_in_order_ = passes == 1;
    halvings_ = std::min(kMostHalvings, int(std::bit_width(unsigned(passes))) - 1);
    return 1 << halvings_;
  }

  // Only in those passes, so never without pages.
  template <size_t Bytes>
  STANCHION_INLINE void fetch() {
    const size_t bytes = kLanes == 16 ? Bytes >> halvings_ : Bytes;
    if (kLanes == 16 && is_in_order_) {
      if (!*page_) return;
      fetch_lines<Bytes, 1>(bytes);
      if ((offset_ += bytes) >= bytes_) offset_ = 0, page_++;
      return;
    }
    if (offset_ < bytes_) kIsIntel ? fetch_lines<Bytes, 1>(bytes) : fetch_lines<Bytes, 2>(bytes);
    if (!*++page_) page_ = first_, offset_ += bytes;
  }

  // Assigning the whole of it would go through memory in pieces, and stall.
  void go_on_from(const Lookahead& copy) { page_ = copy.page_, offset_ = copy.offset_; }

 private:
  static constexpr int kMostHalvings = 2;

  template <size_t Most, int Level>
  STANCHION_INLINE void fetch_lines(size_t bytes) const {
    STANCHION_UNROLL for (size_t line = 0; line < Most; line += 64) {
      if (line > 0 && line >= bytes) return;
      prefetch<Level>(*page_ + offset_ + line);
    }
  }

  const uint8_t *const *first_, *const *page_;
  size_t bytes_, offset_ = 0;
  int halvings_;
  bool is_in_order_;
};

// Loads some consecutive heads of a segment, in the order in which they lie.
//
// Prefetch instructions bring a wide Zen about 20 GB/s. Its own prefetcher makes that 35, but only behind
// a long run of loads. That repays the pause in computing. To shorten the pause, a Lookahead fetches
// the first quarter of the pages during the segment before.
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
