// Weights are dealt out over planes, a piece at a time, so that reading them in order makes several streams.
//
// A core's own misses and prefetches share a few slots, which on Zen 3 are enough for 15 GB/s. Its
// second-level prefetcher adds to that for each stream that it follows, up to 24 GB/s with three.
#pragma once

#include "vec.h"

namespace STANCHION_ISA {

// Zen 5, which has the wider vectors, reads one stream best, and Intel's wide cores get theirs from
// streams.h. Of the narrower cores, only Zen 3 has been timed.
constexpr bool kWantsStreams = kLanes < 16;

constexpr size_t kPieceBytes = 2 * sizeof(Words);

// Where a byte lies, from the start of a round of pieces in the first plane.
constexpr size_t dealt(size_t byte, int planes, size_t plane_bytes) {
  const size_t piece = byte / kPieceBytes;
  return piece % planes * plane_bytes + piece / planes * kPieceBytes + byte % kPieceBytes;
}

}  // namespace STANCHION_ISA
