#pragma once

#include "batch.h"
#include "dispatch.h"
#include "pool.h"
#include "scratch.h"

namespace STANCHION_ISA {

// One layer's keys and values. For each page and KV head come the keys as [head_size][page_size],
// so that lanes run across positions, and then the values as [page_size][head_size].
struct Cache {
  // Vector loads run up to this far past the last value. The extra lanes reach no result.
  static constexpr size_t kSlackBytes = 64;

  FloatType type;
  int pages;
  int page_size;
  int kv_heads;
  int head_size;
  void* data = nullptr;

  size_t half_block() const { return size_t(page_size) * head_size; }
  size_t bytes() const { return 2 * half_block() * kv_heads * pages * size_of(type) + kSlackBytes; }

  template <class T>
  T* keys(int page, int head) const {
    return static_cast<T*>(data) + 2 * half_block() * (size_t(page) * kv_heads + head);
  }
  template <class T>
  T* values(int page, int head) const {
    return keys<T>(page, head) + half_block();
  }
};

// Rotates queries and keys, stores keys and values, and then attends from the cache alone.
struct Attention {
  Cache cache;
  int heads;
  float scale;
  const float* rotations;  // per position: head_size / 2 cosines, then as many sines
  const float* qkv;        // per row: every query head, then the keys, then the values
  float* out;

  int group() const { return heads / cache.kv_heads; }
  void run(Pool& pool, Scratch& scratch, const Batch& batch) const;
};

}  // namespace STANCHION_ISA
