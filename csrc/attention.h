#pragma once

#include "batch.h"
#include "dispatch.h"
#include "norm.h"
#include "pool.h"
#include "scratch.h"

namespace STANCHION_ISA {

// One layer's keys and values. For each page and KV head come the keys as [key_size][page_size],
// so that lanes run across positions, and then the values as [page_size][value_size].
struct Cache {
  // Vector loads run up to this far past the last value. The extra lanes reach no result.
  static constexpr size_t kSlackBytes = 64;

  FloatType type;
  int pages;
  int page_size;
  int kv_heads;
  int key_size;
  int value_size;
  bool values_in_keys;  // a value is the start of its key, and is not stored again
  void* data = nullptr;

  size_t block() const { return size_t(page_size) * (key_size + (values_in_keys ? 0 : value_size)); }
  size_t bytes() const { return block() * kv_heads * pages * size_of(type) + kSlackBytes; }

  template <class T>
  T* keys(int page, int head) const {
    return static_cast<T*>(data) + block() * (size_t(page) * kv_heads + head);
  }
  template <class T>
  T* values(int page, int head) const {
    return keys<T>(page, head) + size_t(page_size) * key_size;
  }
};

// How positions bear on attention. Plain attention has a window and a chunk as long as the context.
struct Positions {
  // A query has a rotation for keys in its own chunk, in the one before, and in all others.
  static constexpr int kRotations = 3;

  const float* rotations;  // per position: width / 2 cosines, then as many sines
  int rotation_count;
  int width;
  const float* scales;  // of the scores, per query position
  int count;
  bool interleaved;
  int window;
  int chunk;

  int rotations_of(int position) const { return std::min(kRotations, position / chunk + 1); }

  // The row of `rotations` for a query's keys that lie `apart` chunks back. Keys use apart = 0.
  const float* rotation(int position, int apart) const {
    const int turn = apart < 2 ? position % chunk + apart * chunk : 2 * chunk - 1;
    return rotations + size_t(std::min(turn, rotation_count - 1)) * width;
  }
};

// The same stretch of every head in a buffer, and a norm to apply to it if it has a weight.
struct Heads {
  const float* data = nullptr;
  size_t row_stride = 0, head_stride = 0;
  Norm norm = {};

  const float* at(size_t row, size_t head) const {
    return data + row * row_stride + head * head_stride;
  }
};

// Rotates queries and keys, stores keys and values, and then attends from the cache alone.
// A query or key is a plain part, which only latent attention has, and then a rotated part.
struct Attention {
  Cache cache;
  Positions positions;
  int heads;
  Heads plain_queries, turned_queries, plain_keys, turned_keys, values;
  float* out;

  void run(Pool& pool, Scratch& scratch, const Batch& batch) const;
};

}  // namespace STANCHION_ISA
