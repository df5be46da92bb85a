#include "attention.h"

#include <numeric>

#include "lookahead.h"

namespace STANCHION_ISA {
namespace {

// Queries that share one pass over a head's keys.
constexpr int kTileQueries = 48;
// Of partials held at once, unless a thread would otherwise have no work at all.
constexpr size_t kMostPartialFloats = 1 << 24;
// A span with no more queries than this for a KV head joins others that have the same prefix.
constexpr int kFewQueries = kTileQueries / 4;
// If a tile has more past its common prefix, reading them in the order in which they lie repays another job.
constexpr int kFewKeys = kSegment / 2;
// Of the second-level cache, for the heads that are swept together.
constexpr size_t kMostSweptBytes = 600 << 10;

// Some rows of one span, with all the query heads of one KV head.
//
// A row that sees only selected keys is a tile of its own. It attends as if those keys were the
// whole sequence, so its work does not grow with the context.
struct Tile {
  const Span* span;
  int head;
  int first_row;
  int rows;
  int position;  // of its first row, in the sequence or among the selected
  int window;
  bool joins;
  const float* selected = nullptr;
  int common = 0;      // leading segments that it and the tile before see whole, on the same pages
  int stored = 0;      // leading segments that are pieces
  size_t offset = 0;   // of their partials

  // Past the last key that one of its rows sees.
  int end_key(int row) const { return joins ? span->joined_with(position + row).end : position + row + 1; }
  int end_key() const { return end_key(rows - 1); }
  int first_key() const { return std::max(0, position + 1 - window); }
  int first_segment() const { return first_key() / kSegment; }
  int end_segment() const { return ceil_div(end_key(), kSegment); }
};

// One segment for some consecutive tiles, as a task of its own.
struct Piece {
  int first_tile, tiles, segment;
};

// Those with a common prefix are neighbours.
std::vector<const Span*> in_page_order(const Paging& paging, const Batch& batch) {
  std::vector<const Span*> spans;
  for (const Span& span : batch.spans) spans.push_back(&span);
  std::ranges::sort(spans, [&](const Span* a, const Span* b) { return a->tables[paging.group] < b->tables[paging.group]; });
  return spans;
}

int common_segments(const AttentionInputs& in, const Tile& a, const Tile& b) {
  for (const Tile* tile : {&a, &b}) {
    const int end = tile->position + tile->rows;
    const bool sees_all = !tile->selected && end <= std::min(tile->window, in.positions.chunk);
    if (!sees_all || tile->rows * in.group() > kFewQueries) return 0;
  }
  const Paging& paging = in.cache.paging;
  const std::vector<int>&ours = a.span->tables[paging.group], &theirs = b.span->tables[paging.group];
  const int pages = int(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
  return std::min({pages * paging.page_size, a.position, b.position}) / kSegment;
}

// Head by head, so that spans with a common prefix find its keys in the processor's cache.
std::vector<Tile> cut_tiles(const Attention& op, const Batch& batch) {
  const int height = std::max(1, kTileQueries / op.in.group());
  const int window = op.in.positions.window, chunk = op.in.positions.chunk;
  std::vector<Tile> tiles;
  for (const Span* each : in_page_order(op.in.cache.paging, batch)) {
    const Span& span = *each;
    // Up to `top` tokens, a selection lists every position.
    const int dense_end = op.selection ? std::min(op.top, span.end()) : span.end();
    for (int at = span.start; at < span.end(); at += tiles.back().rows) {
      const int row = span.row(at), rows = std::min({height, dense_end - at, chunk - at % chunk});
      if (rows > 0) tiles.push_back({&span, 0, row, rows, at, window, op.joins});
      else tiles.push_back({&span, 0, row, 1, op.top - 1, window, false, op.selection + size_t(row) * op.top});
    }
  }
  const int count = int(tiles.size());
  for (int t = 1; t < count; t++) tiles[t].common = common_segments(op.in, tiles[t - 1], tiles[t]);
  tiles.reserve(size_t(count) * op.in.cache.kv_heads);
  for (int t = count; t < count * op.in.cache.kv_heads; t++) tiles.emplace_back(tiles[t - count]).head++;
  return tiles;
}

// Copies one segment of a tile's selected keys, to memory that this thread's next call reuses.
Segment gather(const Cache& cache, const Tile& tile, int index) {
  constexpr int kPageSize = kLogicalLanes, kPages = kSegment / kPageSize;
  thread_local Scratch scratch;
  Cache copy = cache;
  copy.paging.pages = kPages, copy.paging.page_size = kPageSize;
  copy.data = scratch.floats(copy.bytes() / sizeof(float));
  const PageTable table = cache.paging.table(*tile.span);
  const int keys = std::min(kSegment, tile.position + 1 - index * kSegment);
  const int own = tile.span->position(tile.first_row);
  const size_t page_size = cache.paging.page_size;
  for (int key = 0; key < keys; key++) {
    const float listed = tile.selected[index * kSegment + key];
    const int position = listed >= 0 && listed < float(own) ? int(listed) : own;
    with_type(cache.type, [&]<class T>(T) {
      const T* from = cache.keys<T>(table[position / page_size], 0) + position % page_size;
      T* to = copy.keys<T>(key / kPageSize, 0) + key % kPageSize;
      for (size_t i = 0, size = cache.key_size; i < size; i++) to[i * kPageSize] = from[i * page_size];
    });
  }
  thread_local int pages[kPages];
  std::iota(pages, pages + kPages, 0);
  const Stretch all{{pages, 0, kPages}, 0, 0};
  return {copy, all, {}, 0, keys, kSegment};
}

class Pass {
 public:
  Pass(const Attention& op, const Batch& batch)
      : op_(op), in_(op.in), batch_(batch), size_(in_.cache.value_size), group_(in_.group()),
        stride_(Partial::floats(size_)), tiles_(cut_tiles(op, batch)) {}

  void run(Pool& pool, Scratch& scratch) {
    const size_t floats = choose_stored(pool.threads(), in_.query_floats(batch_.rows));
    const std::vector<Piece> pieces = cut_pieces();
    scratch_ = scratch.floats(floats);
    in_.prepare(pool, batch_, scratch_);
    pool.run(int(pieces.size()), [&](int index) {
      const Piece& piece = pieces[index];
      const int swept = swept_heads(piece), head = tiles_[piece.first_tile].head;
      // After a sweep its heads are all at hand, so each fetches for its counterpart in the next.
      const Piece& next = pieces[std::min<size_t>(index + std::max(1, swept), pieces.size() - 1)];
      if (swept && head % swept == 0) sweep(in_.cache, stretch(piece), std::min(swept, in_.cache.kv_heads - head));
      attend(piece, stretch(next), swept > 0, [&](const Tile& tile) { return stored(tile, piece.segment); });
    });
    pool.run(int(tiles_.size()), [&](int t) { reduce(t); });
  }

 private:
  size_t partial_floats(const Tile& tile) const { return size_t(tile.rows) * group_ * stride_; }

  float* stored(const Tile& tile, int segment) const {
    return scratch_ + tile.offset + (segment - tile.first_segment()) * partial_floats(tile);
  }

  // Pieces read a common prefix once, keep the threads level when tiles are too few for that, and
  // read the cache in the order in which it lies.
  // Returns where their partials end.
  size_t choose_stored(int threads, size_t floats) {
    const int count = int(tiles_.size());
    size_t per_segment = 1;
    for (const Tile& tile : tiles_) per_segment += partial_floats(tile);
    const int most = count < threads ? std::numeric_limits<int>::max() : int(kMostPartialFloats / per_segment);
    for (int t = 0; t < count; t++) {
      Tile& tile = tiles_[t];
      const int segments = tile.end_segment() - tile.first_segment();
      const int common = std::max(tile.common, t + 1 < count ? tiles_[t + 1].common : 0);
      const bool is_scarce = threads > 1 && count < 4 * threads && segments > 1;
      const int own_keys = tile.end_key() - std::max(tile.first_key(), common * kSegment);
      const bool is_bound_by_memory = tile.rows * group_ <= kFewQueries && own_keys > kFewKeys && !tile.selected;
      tile.stored = std::min(most, is_scarce || is_bound_by_memory ? segments : common);
      tile.offset = std::exchange(floats, floats + tile.stored * partial_floats(tile));
    }
    return floats;
  }

  // A segment's heads come in turn, so the processor's prefetcher can run on through each page.
  std::vector<Piece> cut_pieces() const {
    std::vector<Piece> pieces;
    const int heads = in_.cache.kv_heads, count = int(tiles_.size()) / heads;
    const auto add = [&](int first, int end, int segment) {
      for (int head = 0; head < heads; head++) pieces.push_back({head * count + first, end - first, segment});
    };
    for (int t = 0; t < count; t++) {
      const Tile& tile = tiles_[t];
      for (int s = tile.first_segment() + tile.common; s < tile.first_segment() + tile.stored; s++) {
        int first = t, end = t + 1;
        for (; end < count && tiles_[end].common > s; end++) {
          if ((end - first) * group_ >= kTileQueries) add(std::exchange(first, end), end, s);
        }
        add(first, end, s);
      }
    }
    return pieces;
  }

  Stretch stretch(const Piece& piece) const {
    const Tile& tile = tiles_[piece.first_tile];
    return {in_.cache.paging.table(*tile.span), tile.head, piece.segment};
  }

  // How many heads of its segment are swept at once, if that pays.
  int swept_heads(const Piece& piece) const {
    const Tile& tile = tiles_[piece.first_tile];
    if (!is_wide_zen() || tile.selected || piece.tiles * tile.rows * group_ > kFewQueries) return 0;
    const size_t head_bytes = in_.cache.head_bytes() * ceil_div(kSegment, in_.cache.paging.page_size);
    return std::min(in_.cache.kv_heads, int(kMostSweptBytes / head_bytes));
  }

  // Writes each tile's partials to partials_of(tile), and fetches the keys of `next`.
  template <class PartialsOf>
  void attend(const Piece& piece, const Stretch& next, bool is_swept, PartialsOf partials_of) const {
    thread_local std::vector<Query> queries;
    queries.clear();
    const int base = piece.segment * kSegment;
    for (const Tile& tile : std::span(tiles_).subspan(piece.first_tile, piece.tiles)) {
      const float* factors = scratch_ + in_.query_offset(batch_.rows, tile.head, tile.first_row);
      float* partial = partials_of(tile);
      for (int row = 0; row < tile.rows; row++) {
        const Visible visible{std::clamp(tile.position + row + 1 - base - tile.window, 0, kSegment),
                              std::clamp(tile.end_key(row) - base, 0, kSegment)};
        for (int head = 0; head < group_; head++, factors += in_.cache.key_size, partial += stride_) {
          queries.push_back({factors, visible, partial});
        }
      }
    }
    const Tile& tile = tiles_[piece.first_tile];
    const Segment segment = tile.selected ? gather(in_.cache, tile, piece.segment)
                                          : Segment{in_.cache, stretch(piece), next, tile.first_key(),
                                                    tile.end_key(), in_.positions.chunk, is_swept};
    segment.attend(queries, in_.rotation_stride(batch_.rows));
  }

  // What a thread that reduces tiles in order reads after this.
  Piece after(const Piece& piece) const {
    if (piece.segment + 1 < tiles_[piece.first_tile].end_segment()) return {piece.first_tile, 1, piece.segment + 1};
    const int t = std::min(piece.first_tile + 1, int(tiles_.size()) - 1);
    return {t, 1, tiles_[t].first_segment() + tiles_[t].stored};
  }

  // Merges a tile's segments, of which it computes those that are not stored, and writes its output.
  void reduce(int t) const {
    const Tile& tile = tiles_[t];
    thread_local Scratch scratch;
    float *merged = scratch.floats(2 * partial_floats(tile)), *spare = merged + partial_floats(tile);
    const int count = tile.rows * group_, first_head = tile.head * group_;
    for (int q = 0; q < count; q++) {
      const Partial first(merged + q * stride_);
      first.clear(size_);
      if (op_.sinks) first.peak() = op_.sinks[first_head + q % group_], first.total() = 1;
    }
    for (int segment = tile.first_segment(); segment < tile.end_segment(); segment++) {
      const bool is_stored = segment < tile.first_segment() + tile.stored;
      const Piece piece{t, 1, segment};
      if (!is_stored) attend(piece, stretch(after(piece)), false, [&](const Tile&) { return spare; });
      float* next = is_stored ? stored(tile, segment) : spare;
      for (int q = 0; q < count; q++) {
        Partial(merged + q * stride_).absorb(Partial(next + q * stride_), size_);
      }
    }
    for (int q = 0; q < count; q++) {
      const Partial whole(merged + q * stride_);
      const size_t row = tile.first_row + q / group_;
      float* out = op_.out + (row * in_.heads + first_head + q % group_) * size_;
      for (int i = 0; i < size_; i += kLanes) {
        store_first(out + i, load(whole.mix() + i) / whole.total(), size_ - i);
      }
    }
  }

  const Attention& op_;
  const AttentionInputs& in_;
  const Batch& batch_;
  const int size_, group_, stride_;
  std::vector<Tile> tiles_;
  float* scratch_ = nullptr;  // the rotated queries, and then the stored partials
};

}  // namespace

void Attention::run(Pool& pool, Scratch& scratch, const Batch& batch) const {
  Pass(*this, batch).run(pool, scratch);
}

}  // namespace STANCHION_ISA
