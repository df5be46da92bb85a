#include "attention.h"

#include "segment.h"

namespace STANCHION_ISA {
namespace {

// Queries that share one pass over a head's keys.
constexpr int kTileQueries = 48;
constexpr int kRowsPerStoreTask = 16;

// Some rows of one span, with all the query heads of one KV head.
struct Tile {
  const Span* span;
  int head;
  int first_row;
  int rows;

  int position() const { return span->start + first_row - span->first_row; }
  int segments() const { return ceil_div(position() + rows, kSegment); }
};

template <class T>
class Pass {
 public:
  Pass(const Attention& op, const Batch& batch)
      : op_(op), batch_(batch), rows_(int(batch.tokens.size())), size_(op.cache.head_size),
        group_(op.group()), stride_(Partial::floats(size_)) {}

  void run(Pool& pool, Scratch& scratch) {
    const std::vector<Tile> tiles = cut_tiles();
    // Too few tiles to keep the threads level: give each of their segments its own task.
    const bool by_segment = int(tiles.size()) < 4 * pool.threads();
    std::vector<std::pair<int, int>> pieces;  // tile and segment
    std::vector<size_t> offsets;              // of each tile's partials
    size_t floats = round_up(rows_ * op_.heads * size_, kLogicalLanes);
    for (int t = 0; by_segment && t < int(tiles.size()); t++) {
      for (int s = 0; s < tiles[t].segments(); s++) pieces.emplace_back(t, s);
      offsets.push_back(floats);
      floats += tiles[t].segments() * partial_floats(tiles[t]);
    }
    queries_ = scratch.floats(floats);
    pool.run(ceil_div(rows_, kRowsPerStoreTask), [&](int task) { store_rows(task); });
    if (pieces.size() <= tiles.size()) {
      return pool.run(int(tiles.size()), [&](int t) {
        reduce(tiles[t], [&](int s, float* spare) { return attend(tiles[t], s, spare); });
      });
    }
    const auto stored = [&](int t, int s) {
      return queries_ + offsets[t] + s * partial_floats(tiles[t]);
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
    const int height = std::max(1, kTileQueries / group_);
    std::vector<Tile> tiles;
    for (int head = 0; head < op_.cache.kv_heads; head++) {
      for (const Span& span : batch_.spans) {
        for (int row = 0; row < span.rows; row += height) {
          tiles.push_back({&span, head, span.first_row + row, std::min(height, span.rows - row)});
        }
      }
    }
    return tiles;
  }

  size_t partial_floats(const Tile& tile) const { return size_t(tile.rows) * group_ * stride_; }

  // Rotated queries lie as [KV head][row][group], so that a tile's are consecutive.
  float* queries(int head, int row) const {
    return queries_ + (size_t(head) * rows_ + row) * group_ * size_;
  }

  // Calls put(i, values, count) for each vector of the head, rotated to `position`.
  template <class Put>
  void rotate(const float* head, int position, Put put) const {
    const int half = size_ / 2;
    const float* cosines = op_.rotations + size_t(position) * size_;
    for (int i = 0; i < half; i += kLanes) {
      const int count = std::min(kLanes, half - i);
      const Vec a = load_first(head + i, count), b = load_first(head + half + i, count);
      const Vec cos = load_first(cosines + i, count), sin = load_first(cosines + half + i, count);
      put(i, a * cos - b * sin, count);
      put(half + i, b * cos + a * sin, count);
    }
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
    const int position = span.start + row - span.first_row;
    const int page = span.pages[position / cache.page_size], slot = position % cache.page_size;
    const float* from = op_.qkv + size_t(row) * (op_.heads + 2 * cache.kv_heads) * size_;
    for (int head = 0; head < op_.heads; head++, from += size_) {
      float* to = queries(head / group_, row) + head % group_ * size_;
      rotate(from, position, [&](int i, Vec x, int n) { store_first(to + i, x * op_.scale, n); });
    }
    for (int head = 0; head < cache.kv_heads; head++, from += size_) {
      T* to = cache.keys<T>(page, head) + slot;
      rotate(from, position, [&](int i, Vec x, int count) {
        T lanes[kLanes];
        store(lanes, x);
        for (int j = 0; j < count; j++) to[size_t(i + j) * cache.page_size] = lanes[j];
      });
    }
    for (int head = 0; head < cache.kv_heads; head++, from += size_) {
      T* to = cache.values<T>(page, head) + slot * size_;
      for (int i = 0; i < size_; i += kLanes) {
        store_first(to + i, load_first(from + i, size_ - i), size_ - i);
      }
    }
  }

  float* attend(const Tile& tile, int index, float* partials) const {
    constexpr int kQueries = Segment<T>::kQueries;
    const Segment<T> segment(op_.cache, *tile.span, tile.head, index, tile.position() + tile.rows);
    const int count = tile.rows * group_, first_visible = tile.position() + 1 - index * kSegment;
    for (int first = 0; first < count; first += kQueries) {
      int visible[kQueries];
      for (int q = 0; q < kQueries; q++) {
        visible[q] = std::clamp(first_visible + (first + q) / group_, 0, kSegment);
      }
      with_count<kQueries>(count - first, [&](auto n) {
        segment.template attend<n()>(queries(tile.head, tile.first_row) + first * size_, visible,
                                     partials + first * stride_);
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
    for (int segment = 0; segment < tile.segments(); segment++) {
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
  float* queries_ = nullptr;
};

}  // namespace

void Attention::run(Pool& pool, Scratch& scratch, const Batch& batch) const {
  with_type(cache.type, [&]<class T>(T) { Pass<T>(*this, batch).run(pool, scratch); });
}

}  // namespace STANCHION_ISA
