// What every kind of attention does first: it normalises and rotates queries and keys, and stores
// keys and values.
#pragma once

#include "cache.h"
#include "norm.h"
#include "pool.h"

namespace STANCHION_ISA {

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
  const int* axes = nullptr;  // for each pair, the coordinate that turns it, or null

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

  // The result may lie in `spare`.
  const float* read(size_t row, size_t head, float* spare) const {
    const float* at = data + row * row_stride + head * head_stride;
    if (!norm.weight) return at;
    norm.apply(at, spare);
    return spare;
  }
};

// Queries or keys. A head starts with the part to rotate, unless that lies apart in `rotary`.
struct RotatedHeads {
  Heads main = {}, rotary = {};
};

struct AttentionInputs {
  Cache cache;
  Positions positions;
  int heads;
  RotatedHeads queries;
  RotatedHeads keys = {};  // none, if another op stores them
  Heads values = {};

  int group() const { return heads / cache.kv_heads; }

  // Rotated queries lie as [rotation][KV head][row][group], so that a tile's are consecutive. For an
  // int16 cache each is rounded, and has its scale in the place of its last float.
  size_t query_offset(int rows, int head, int row) const {
    return (size_t(head) * rows + row) * group() * cache.key_size;
  }
  size_t rotation_stride(int rows) const { return round_up(rows * heads * cache.key_size, kLogicalLanes); }
  size_t query_floats(int rows) const {
    return positions.rotations_of(positions.count - 1) * rotation_stride(rows);
  }

  // Fills the cache, and `rotated` with the scaled queries.
  void prepare(Pool& pool, const Batch& batch, float* rotated) const;
};

}  // namespace STANCHION_ISA
