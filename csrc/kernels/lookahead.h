#pragma once

#include "segment.h"
#include "streams.h"

namespace STANCHION_ISA {

// Fetches the pages of the next segment, at the pace at which this one is read.
//
// It takes a little of each page in turn, since a core reads several streams faster than one.
class Lookahead {
 public:
  // `pages` has room for kSegment + 1, and outlives this.
  Lookahead(const Cache& cache, const Stretch& next, const uint8_t** pages)
      : first_(pages), page_(pages), bytes_(cache.head_bytes()) {
    const int size = cache.paging.page_size, end = std::min(next.table.end, ceil_div((next.index + 1) * kSegment, size));
    int page = std::clamp(next.index * kSegment / size, next.table.first, next.table.end - 1);
    do *pages++ = cache.keys<uint8_t>(next.table[page], next.head);
    while (++page < end);
    *pages = nullptr;
  }

  template <size_t Bytes>
  STANCHION_INLINE void fetch() {
    if (offset_ < bytes_) kHasPageStreams ? prefetch<1>(*page_ + offset_, Bytes) : prefetch(*page_ + offset_, Bytes);
    if (!*++page_) page_ = first_, offset_ += Bytes;
  }

 private:
  const uint8_t *const *first_, *const *page_;
  size_t bytes_, offset_ = 0;
};

}  // namespace STANCHION_ISA
