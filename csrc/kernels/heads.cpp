#include "heads.h"

#include "int16.h"
#include "scratch.h"

namespace STANCHION_ISA {
namespace {

constexpr int kRowsPerTask = 4;
constexpr int kKeysPerLine = 16;  // of 32-bit terms, which are the widest

// One query or key head, normalised: its plain part, and then its rotated pairs in two halves.
// Queries and keys are reordered alike, so their products are those of the model's order.
class HeadBuffer {
 public:
  HeadBuffer(int size, const Positions& positions)
      : plain_(size - positions.width), half_(positions.width / 2),
        interleaved_(positions.interleaved) {
    thread_local Scratch scratch;
    const int padded = round_up(size, kLogicalLanes);
    rotated_ = scratch.floats(3 * padded + positions.width), levels_ = rotated_ + padded, spare_ = levels_ + padded;
  }

  float* spare() const { return spare_; }
  float* rotated() const { return rotated_; }
  float* levels() const { return levels_; }

  void read(const RotatedHeads& heads, int row, int head) {
    const float* main = heads.main.read(row, head, spare_);
    plain_part_ = heads.rotary.data ? main : main + 2 * half_;
    turned_part_ = heads.rotary.data ? heads.rotary.read(row, head, spare_ + plain_) : main;
    if (!interleaved_) return;
    float* halves = spare_ + plain_ + 2 * half_;
    for (int i = 0; i < 2 * half_; i++) halves[i % 2 * half_ + i / 2] = turned_part_[i];
    turned_part_ = halves;
  }

  void rotate(const float* cosines, float factor, float* out) const {
    for (int i = 0; i < plain_; i += kLanes) {
      store_first(out + i, load_first(plain_part_ + i, plain_ - i) * factor, plain_ - i);
    }
    for (int i = 0; i < half_; i += kLanes) {
      const int n = half_ - i;
      const Vec a = load_first(turned_part_ + i, n), b = load_first(turned_part_ + half_ + i, n);
      const Vec cos = load_first(cosines + i, n), sin = load_first(cosines + half_ + i, n);
      store_first(out + plain_ + i, (a * cos - b * sin) * factor, n);
      store_first(out + plain_ + half_ + i, (b * cos + a * sin) * factor, n);
    }
  }

 private:
  const int plain_, half_;
  const bool interleaved_;
  float *rotated_, *levels_, *spare_;
  const float *plain_part_ = nullptr, *turned_part_ = nullptr;
};

// A row's cosines and sines. They may lie in memory that this thread's next call reuses.
const float* rotation_of(const Positions& positions, const Span& span, int row) {
  if (!positions.axes || span.coordinates.empty()) return positions.rotation(span.position(row), 0);
  thread_local Scratch scratch;
  float* gathered = scratch.floats(positions.width);
  for (int pair = 0, half = positions.width / 2; pair < half; pair++) {
    const float* own = positions.rotations + size_t(span.coordinate(row, positions.axes[pair])) * positions.width;
    gathered[pair] = own[pair], gathered[half + pair] = own[half + pair];
  }
  return gathered;
}

void rotate_queries(const AttentionInputs& in, int rows, const Span& span, int row, float* rotated) {
  const Positions& positions = in.positions;
  const float* own_rotation = rotation_of(positions, span, row);
  const int position = span.position(row), group = in.group(), rotations = positions.rotations_of(position);
  const int size = in.cache.key_size;
  HeadBuffer buffer(size, positions);
  for (int head = 0; head < in.heads; head++) {
    buffer.read(in.queries, row, head);
    float* to = rotated + in.query_offset(rows, head / group, row) + head % group * size;
    float factor = 0;  // the first rotation's norm serves for all, as they are alike but for rounding
    for (int apart = 0; apart < rotations; apart++, to += in.rotation_stride(rows)) {
      const float* rotation = apart ? positions.rotation(position, apart) : own_rotation;
      buffer.rotate(rotation, positions.scales[position], in.cache.is_int16() ? buffer.rotated() : to);
      if (!in.cache.is_int16()) continue;
      if (apart == 0) factor = kActivationNorm / norm_of(buffer.rotated(), size), to[size - 1] = 1 / factor;
      store_levels(buffer.rotated(), size, factor, to);
    }
  }
}

// The bits of a scale, rounded to a bfloat16: upwards, so that levels keep within their bounds. NaN stays NaN.
uint32_t held_scale(float scale) {
  return (std::min(std::bit_cast<uint32_t>(scale), 0x7fc00000u) + 0xffff) & 0xffff0000;
}

// Where one head of one position lies in the cache.
struct Entry {
  const Cache& cache;
  int page, slot, head = 0;

  Entry(const Cache& cache, const Span& span, int row)
      : cache(cache), page(cache.paging.table(span)[span.position(row) / cache.paging.page_size]),
        slot(span.position(row) % cache.paging.page_size) {}

  // A key's terms each lie in a line of their own, and with few rows those have left the caches.
  void fetch() const {
    const size_t term = cache.is_int16() ? sizeof(uint32_t) : size_of(cache.type), end = cache.key_bytes();
    const size_t stride = std::max<size_t>(term * cache.slots(), 64), value_bytes = cache.value_bytes() / cache.slots();
    for (size_t at = slot * term; at < end; at += stride) prefetch_to_write(cache.keys<uint8_t>(page, head) + at, 1);
    prefetch_to_write(cache.values<uint8_t>(page, head) + slot / 2 * 2 * value_bytes, 2 * value_bytes);
  }

  // `value` is null where the cache has none of its own.
  template <class T>
  void write(const float* key, const float* value) const {
    T *keys = cache.keys<T>(page, head) + slot, *values = cache.values<T>(page, head) + slot * cache.value_size;
    const size_t stride = cache.slots();
    for (int i = 0, size = cache.key_size; i < size; i += kLanes) {
      T lanes[kLanes];
      store(lanes, load_first(key + i, size - i));
      for (int j = 0; j < std::min(kLanes, size - i); j++) keys[(i + j) * stride] = lanes[j];
    }
    for (int i = 0, size = cache.value_size; value && i < size; i += kLanes) {
      store_first(values + i, load_first(value + i, size - i), size - i);
    }
  }

  void write_int16(const float* key, const float* value, float* levels) const {
    const int size = cache.key_size, words = cache.key_words();
    const uint32_t key_scale = held_scale(norm_of(key, size) / kActivationNorm);
    const uint32_t value_scale = held_scale((magnitude_of(value, size) + kTiny) / kLargestValue);
    store_levels(key, size, 1 / std::bit_cast<float>(key_scale), levels);
    uint32_t* keys = cache.keys<uint32_t>(page, head) + slot;
    uint32_t* values = cache.values<uint32_t>(page, head) + slot / 2 * size;
    const size_t stride = cache.slots();
    for (int i = 0; i < words; i++) keys[i * stride] = load_as<uint32_t>(levels + i);
    keys[words * stride] = value_scale | key_scale >> 16;
    // The spare slot of a page of odd size meets the weight of the next page's first key.
    if (slot % 2 == 0 && slot + 1 == cache.paging.page_size) std::fill_n(values, size, 0);
    const float factor = 1 / std::bit_cast<float>(value_scale);
    for (int i = 0; i < size; i += kLanes) {
      const int count = std::min(kLanes, size - i);
      store_halves(values + i, slot % 2, levels_of(load_first(value + i, count), factor), count);
    }
  }
};

void fetch_row(const Cache& cache, const Span& span, int row) {
  Entry entry(cache, span, row);
  // A span's later keys share the lines of those before, and its values are written in order.
  if (row != span.first_row && entry.slot % kKeysPerLine) return;
  for (; entry.head < cache.kv_heads; entry.head++) entry.fetch();
}

void store_row(const AttentionInputs& in, const Span& span, int row) {
  const Cache& cache = in.cache;
  const float* rotation = rotation_of(in.positions, span, row);
  HeadBuffer buffer(cache.key_size, in.positions);
  for (Entry entry(cache, span, row); entry.head < cache.kv_heads; entry.head++) {
    buffer.read(in.keys, row, entry.head);
    buffer.rotate(rotation, 1, buffer.rotated());
    const float* value = in.values.data ? in.values.read(row, entry.head, buffer.spare()) : nullptr;
    if (cache.is_int16()) entry.write_int16(buffer.rotated(), value, buffer.levels());
    else with_type(cache.type, [&]<class T>(T) { entry.write<T>(buffer.rotated(), value); });
  }
}

}  // namespace

void AttentionInputs::prepare(Pool& pool, const Batch& batch, float* rotated) const {
  pool.run(batch.rows, kRowsPerTask, [&](int row) {
    const Span& span = batch.span_of(row);
    if (keys.main.data) fetch_row(cache, span, row);
    prefetch(queries.main.data + (row + 1) * queries.main.row_stride, queries.main.row_stride);
    rotate_queries(*this, batch.rows, span, row, rotated);
    if (keys.main.data) store_row(*this, span, row);
  });
}

}  // namespace STANCHION_ISA
