// Prefetching that keeps an Intel core's own prefetcher busy.
//
// That follows each page apart, and is driven best by requests for the first-level cache. On Ice Lake,
// a core that asks so for eight pages side by side reads a third faster than one that takes them in turn.
// Zen 3 loses by it.
#pragma once

#include "cores.h"

namespace STANCHION_ISA {

constexpr uintptr_t kStreamBytes = 4096, kStreams = 8, kStreamTurnBytes = 256;
constexpr uintptr_t kStreamWindowBytes = kStreams * kStreamBytes;

// Calls for consecutive ranges fetch every line once, but each aligned window's pages take turns.
// So the ranges must lie a window ahead of what is being read.
STANCHION_INLINE void prefetch_side_by_side(const void* first, size_t bytes) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(first) / kStreamTurnBytes;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(first) + bytes) / kStreamTurnBytes;
  constexpr uintptr_t kTurns = kStreamWindowBytes / kStreamTurnBytes;
  for (uintptr_t turn = begin; turn < end; turn++) {
    const uintptr_t page = turn / kTurns * kStreams + turn % kStreams, round = turn % kTurns / kStreams;
    prefetch<1>(reinterpret_cast<const uint8_t*>(page * kStreamBytes + round * kStreamTurnBytes), kStreamTurnBytes);
  }
}

}  // namespace STANCHION_ISA
