// Recurrent layers on write-once pages, as stanchion.ops.recurrent defines them.
#pragma once

#include "activation.h"
#include "cache.h"
#include "pool.h"

namespace STANCHION_ISA {

// A page holds its rows of x.
struct Convolve {
  RecurrentCache cache;
  int channels, kernel;
  const float* taps;  // [kernel][channels]
  const float* bias;  // or null
  Activation activation;
  const float* x;
  float* out;

  size_t page_floats() const { return size_t(cache.paging.page_size) * channels; }
  void run(Pool& pool, const Batch& batch) const;
};

// The gated delta rule, or Mamba-2. A page has a block for each key head: its rows' keys as
// [key_size][row], and then for each of its heads the state before the first row, as
// [key_size][value_size], the updates u as [row][value_size], and the rows' decays.
struct Scan {
  static constexpr int kPageSize = 16;

  RecurrentCache cache;
  bool is_delta;
  int heads, key_heads, key_size, value_size;
  const float *log_rate, *step_bias;
  const float* skip;  // or null
  const float *qkv = nullptr, *gates = nullptr;
  float* out = nullptr;

  int group() const { return heads / key_heads; }
  size_t qkv_width() const { return 2 * key_heads * key_size + heads * value_size; }
  size_t gate_width() const { return (is_delta ? 2 : 1) * heads; }
  size_t head_floats() const { return size_t(key_size + kPageSize) * value_size + kPageSize; }
  size_t block_floats() const { return key_size * kPageSize + group() * head_floats(); }
  size_t page_floats() const { return key_heads * block_floats(); }
  void run(Pool& pool, const Batch& batch) const;
};

}  // namespace STANCHION_ISA
