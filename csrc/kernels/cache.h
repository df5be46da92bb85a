#pragma once

#include "batch.h"
#include "dispatch.h"
#include "numerics.h"

namespace STANCHION_ISA {

// Vector loads run up to this far past a cache's last value. The extra lanes reach no result.
constexpr size_t kSlackBytes = 64;

// One layer's keys and values. For each page and KV head come the keys as [key_size][page_size],
// so that lanes run across positions, and then the values as [page_size][value_size].
//
// An int16 cache is in words, each with two neighbouring terms of a sum. Keys are [key_size / 2][slots].
// A row of words follows with each position's bfloat16 scales, the key's and then the value's.
// Values are [slots / 2][value_size].
struct Cache {
  CacheType type;
  Paging paging;
  int kv_heads;
  int key_size;
  int value_size;
  bool values_in_keys;  // a value is the start of its key, and is not stored again
  void* data = nullptr;

  bool is_int16() const { return type == CacheType::int16; }
  int slots() const { return round_up(paging.page_size, 1 + is_int16()); }
  int key_words() const { return ceil_div(key_size, 2); }
  size_t key_bytes() const { return size_t(slots()) * (is_int16() ? 2 * key_words() + 2 : key_size) * size_of(type); }
  size_t value_bytes() const { return values_in_keys ? 0 : size_t(slots()) * value_size * size_of(type); }
  size_t head_bytes() const { return key_bytes() + value_bytes(); }
  size_t page_bytes() const { return head_bytes() * kv_heads; }
  size_t bytes() const { return page_bytes() * paging.pages + kSlackBytes; }

  template <class T>
  T* keys(int page, int head) const {
    return reinterpret_cast<T*>(static_cast<uint8_t*>(data) + head_bytes() * (size_t(page) * kv_heads + head));
  }
  template <class T>
  T* values(int page, int head) const {
    return keys<T>(page, head) + key_bytes() / sizeof(T);
  }
};

// One recurrent op's pages, which it lays out itself.
struct RecurrentCache {
  Paging paging;
  size_t page_floats;
  void* data = nullptr;

  size_t page_bytes() const { return page_floats * sizeof(float); }
  size_t bytes() const { return page_bytes() * paging.pages + kSlackBytes; }
  float* page(int index) const { return static_cast<float*>(data) + index * page_floats; }
};

}  // namespace STANCHION_ISA
