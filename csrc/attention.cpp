#include "attention.h"

#include "segment.h"

namespace STANCHION_ISA {
namespace {

// Queries that share one pass over a head's keys.
constexpr int kTileQueries = 48;
constexpr int kRowsPerStoreTask = 4;

// Some rows of one span, with all the query heads of one KV head.
struct Tile {
  const Span* span;
  int head;
  int first_row;
  int rows;
  int window;

  int position() const { return span->start + first_row - span->first_row; }
  int first_segment() const { return std::max(0, position() + 1 - window) / kSegment; }
  int end_segment() const { return ceil_div(position() + rows, kSegment); }
};

// One query or key head, normalised, with its rotated pairs split into two halves.
class HeadBuffer {
 public:
  HeadBuffer(int size, const Positions& positions)
      : plain_(size - positions.width), half_(positions.width / 2),
        interleaved_(positions.interleaved) {
    thread_local Scratch scratch;
    spare_ = scratch.floats(size + positions.width);
  }

  void read(const Heads& plain, const Heads& turned, int row, int head) {
    plain_part_ = normalised(plain, row, head, spare_);
    turned_part_ = normalised(turned, row, head, spare_ + plain_);
    if (!interleaved_) return;
    float* halves = spare_ + plain_ + 2 * half_;
    for (int i = 0; i < 2 * half_; i++) halves[i % 2 * half_ + i / 2] = turned_part_[i];
    turned_part_ = halves;
  }

  // Calls put(i, values, count) for each vector of the head.
  template <class Put>
  void rotate(const float* cosines, Put put) const {
    for (int i = 0; i < plain_; i += kLanes) {
      put(i, load_first(plain_part_ + i, plain_ - i), std::min(kLanes, plain_ - i));
    }
    for (int i = 0; i < half_; i += kLanes) {
      const int n = std::min(kLanes, half_ - i);
      const Vec a = load_first(turned_part_ + i, n), b = load_first(turned_part_ + half_ + i, n);
      const Vec cos = load_first(cosines + i, n), sin = load_first(cosines + half_ + i, n);
      put(plain_ + i, a * cos - b * sin, n);
      put(plain_ + half_ + i, b * cos + a * sin, n);
    }
  }

 private:
  static const float* normalised(const Heads& heads, int row, int head, float* spare) {
    if (!heads.norm.weight) return heads.at(row, head);
    heads.norm.apply(heads.at(row, head), spare);
    return spare;
  }

  const int plain_, half_;
  const bool interleaved_;
  float* spare_;
  const float *plain_part_ = nullptr, *turned_part_ = nullptr;
};

template <class T>
class Pass {
 public:
  Pass(const Attention& op, const Batch& batch)
      : op_(op), batch_(batch), rows_(batch.rows()), size_(op.cache.value_size),
        group_(op.heads / op.cache.kv_heads), stride_(Partial::floats(size_)),
        rotation_stride_(round_up(rows_ * op.heads * op.cache.key_size, kLogicalLanes)) {}

  void run(Pool& pool, Scratch& scratch) {
    const std::vector<Tile> tiles = cut_tiles();
    // Too few tiles to keep the threads level: give each of their segments its own task.
    const bool by_segment = int(tiles.size()) < 4 * pool.threads();
    std::vector<std::pair<int, int>> pieces;  // tile and segment
    std::vector<size_t> offsets;              // of each tile's partials
    size_t floats = op_.positions.rotations_of(op_.positions.count - 1) * rotation_stride_;
    for (int t = 0; by_segment && t < int(tiles.size()); t++) {
      offsets.push_back(floats);
      for (int s = tiles[t].first_segment(); s < tiles[t].end_segment(); s++) {
        pieces.emplace_back(t, s);
        floats += partial_floats(tiles[t]);
      }
    }
    queries_ = scratch.floats(floats);
    pool.run(ceil_div(rows_, kRowsPerStoreTask), [&](int task) { store_rows(task); });
    if (pieces.size() <= tiles.size()) {
      return pool.run(int(tiles.size()), [&](int t) {
        reduce(tiles[t], [&](int s, float* spare) { return attend(tiles[t], s, spare); });
      });
    }
    const auto stored = [&](int t, int s) {
      return queries_ + offsets[t] + (s - tiles[t].first_segment()) * partial_floats(tiles[t]);
    };
    pool.run(int(pieces.size()), [&](int piece) {
      const auto [t, s] = pieces[piece];
      attend(tiles[t], s, stored(t, s));
    });
    pool.run(int(tiles.size()), [&](int t) {
      reduce(tiles[t], [&](int s, float*) { return stored(t, s); });
    });
  }

 private:
  // Head by head, so that spans with a common prefix find its keys in the processor's cache.
  std::vector<Tile> cut_tiles() const {
    const int height = std::max(1, kTileQueries / group_), chunk = op_.positions.chunk;
    std::vector<Tile> tiles;
    for (int head = 0; head < op_.cache.kv_heads; head++) {
      for (const Span& span : batch_.spans) {
        for (int row = 0; row < span.rows; row += tiles.back().rows) {
          const int rows = std::min({height, span.rows - row, chunk - (span.start + row) % chunk});
          tiles.push_back({&span, head, span.first_row + row, rows, op_.positions.window});
        }
      }
    }
    return tiles;
  }

  size_t partial_floats(const Tile& tile) const { return size_t(tile.rows) * group_ * stride_; }

  // Rotated queries lie as [rotation][KV head][row][group], so that a tile's are consecutive.
  float* queries(int head, int row) const {
    return queries_ + (size_t(head) * rows_ + row) * group_ * op_.cache.key_size;
  }

  void store_rows(int task) const {
    const int begin = task * kRowsPerStoreTask, end = begin + kRowsPerStoreTask;
    for (const Span& span : batch_.spans) {
      const int stop = std::min(end, span.first_row + span.rows);
      for (int row = std::max(begin, span.first_row); row < stop; row++) store_row(span, row);
    }
  }

  void store_row(const Span& span, int row) const {
    const Cache& cache = op_.cache;
    const Positions& positions = op_.positions;
    const int position = span.start + row - span.first_row;
    const int page = span.pages[position / cache.page_size], slot = position % cache.page_size;
    HeadBuffer buffer(cache.key_size, positions);
    for (int head = 0; head < op_.heads; head++) {
      buffer.read(op_.plain_queries, op_.turned_queries, row, head);
      float* to = queries(head / group_, row) + head % group_ * cache.key_size;
      for (int apart = 0; apart < positions.rotations_of(position); apart++, to += rotation_stride_) {
        buffer.rotate(positions.rotation(position, apart), [&](int i, Vec x, int count) {
          store_first(to + i, x * positions.scales[position], count);
        });
      }
    }
    for (int head = 0; head < cache.kv_heads; head++) {
      buffer.read(op_.plain_keys, op_.turned_keys, row, head);
      T* key = cache.keys<T>(page, head) + slot;
      buffer.rotate(positions.rotation(position, 0), [&](int i, Vec x, int count) {
        T lanes[kLanes];
        store(lanes, x);
        for (int j = 0; j < count; j++) key[size_t(i + j) * cache.page_size] = lanes[j];
      });
      T* value = cache.values<T>(page, head) + slot * size_;
      for (int i = 0; i < size_ && !cache.values_in_keys; i += kLanes) {
        store_first(value + i, load_first(op_.values.at(row, head) + i, size_ - i), size_ - i);
      }
    }
  }

  float* attend(const Tile& tile, int index, float* partials) const {
    constexpr int kQueries = Segment<T>::kQueries;
    const Segment<T> segment(op_.cache, *tile.span, tile.head, index, tile.position() + tile.rows,
                             op_.positions.chunk);
    const int count = tile.rows * group_, first_end = tile.position() + 1 - index * kSegment;
    for (int first = 0; first < count; first += kQueries) {
      Visible visible[kQueries];
      for (int q = 0; q < kQueries; q++) {
        const int end = first_end + (first + q) / group_;
        visible[q] = {std::clamp(end - op_.positions.window, 0, kSegment), std::clamp(end, 0, kSegment)};
      }
      const float* own = queries(tile.head, tile.first_row) + first * op_.cache.key_size;
      with_count<kQueries>(count - first, [&](auto n) {
        float* out = partials + first * stride_;
        if (first == 0) segment.template attend<n(), true>(own, rotation_stride_, visible, out);
        else segment.template attend<n(), false>(own, rotation_stride_, visible, out);
      });
    }
    return partials;
  }

  // Merges a tile's segments and writes its output. partials_of(segment, spare) gives a
  // segment's partials, and may put them in `spare`.
  template <class PartialsOf>
  void reduce(const Tile& tile, PartialsOf partials_of) const {
    thread_local Scratch scratch;
    float* merged = scratch.floats(2 * partial_floats(tile));
    const int count = tile.rows * group_;
    for (int q = 0; q < count; q++) Partial(merged + q * stride_).clear(size_);
    for (int segment = tile.first_segment(); segment < tile.end_segment(); segment++) {
      float* next = partials_of(segment, merged + partial_floats(tile));
      for (int q = 0; q < count; q++) {
        Partial(merged + q * stride_).absorb(Partial(next + q * stride_), size_);
      }
    }
    for (int q = 0; q < count; q++) {
      const Partial whole(merged + q * stride_);
      const size_t row = tile.first_row + q / group_;
      float* out = op_.out + (row * op_.heads + tile.head * group_ + q % group_) * size_;
      for (int i = 0; i < size_; i += kLanes) {
        store_first(out + i, load(whole.mix() + i) / whole.total(), size_ - i);
      }
    }
  }

  const Attention& op_;
  const Batch& batch_;
  const int rows_, size_, group_, stride_;
  const size_t rotation_stride_;
  float* queries_ = nullptr;
};

}  // namespace

void Attention::run(Pool& pool, Scratch& scratch, const Batch& batch) const {
  with_type(cache.type, [&]<class T>(T) { Pass<T>(*this, batch).run(pool, scratch); });
}

}  // namespace STANCHION_ISA
