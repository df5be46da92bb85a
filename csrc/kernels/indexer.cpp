#include <functional>
#include <numeric>

#include "attention.h"
#include "float_segment.h"

namespace STANCHION_ISA {
namespace {

// Rows whose scores are held at once, each as long as its context.
constexpr int kRowsPerRound = 16;

// Scores one segment of a row's keys, summing the heads in order.
template <class T>
void score_segment(const Indexer& op, const Span& span, int row, const float* queries, int index,
                   float* out) {
  constexpr int kQueries = FloatSegment<T>::kQueries;
  const AttentionInputs& in = op.in;
  const int end = span.position(row) + 1, keys = std::min(kSegment, end - index * kSegment);
  const Stretch own{in.cache.paging.table(span), 0, index};
  FloatSegment<T> segment({in.cache, own, {}, 0, end, in.positions.chunk});
  alignas(64) Scores scores[kQueries] = {};
  std::fill_n(out, kSegment, 0.0f);
  // Whole tiles only: the last steps back over heads that are done, or runs on into spare queries.
  for (int done = 0; done < in.heads; done += kQueries) {
    const int first = std::max(0, std::min(done, in.heads - kQueries));
    Query tile[kQueries];
    for (int q = 0; q < kQueries; q++) tile[q].factors = queries + (first + q) * in.cache.key_size;
    segment.template score_keys<kQueries, false>(tile, 0, {0, keys}, scores);
    for (int head = done; head < std::min(in.heads, done + kQueries); head++) {
      const Vec weight = splat(op.weights[size_t(row) * in.heads + head]);
      for (int i = 0; i < keys; i += kLanes) {
        store(out + i, fma(weight, max(Vec{}, load(scores[head - first] + i)), load(out + i)));
      }
    }
  }
}

// Integers in the order of the scores. NaN has a place too, so there are always `top` best.
int32_t rank_of(float score) {
  const int32_t bits = score == score ? std::bit_cast<int32_t>(score) : 0x7fffffff;
  return bits < 0 ? -(bits & 0x7fffffff) : bits;
}

void select(const float* scores, int count, int top, float* out) {
  thread_local std::vector<int32_t> ranks;
  ranks.resize(count);
  std::transform(scores, scores + count, ranks.begin(), rank_of);
  std::nth_element(ranks.begin(), ranks.begin() + top - 1, ranks.end(), std::greater{});
  const int32_t least = ranks[top - 1];
  auto ties = std::count(ranks.begin(), ranks.begin() + top, least);
  for (int position = 0; position < count; position++) {
    const int32_t rank = rank_of(scores[position]);
    if (rank > least || (rank == least && ties-- > 0)) *out++ = float(position);
  }
}

}  // namespace

void Indexer::run(Pool& pool, Scratch& scratch, const Batch& batch) const {
  std::vector<int> choosing;  // the rows with more than `top` positions before them
  int segments = 0;
  for (const Span& span : batch.spans) {
    for (int position = span.start; position < span.end(); position++) {
      if (position < top) {
        float* listed = out + size_t(span.row(position)) * top;
        std::iota(listed, listed + position + 1, 0.0f);
        std::fill(listed + position + 1, listed + top, -1.0f);
      } else {
        choosing.push_back(span.row(position));
        segments = std::max(segments, position / kSegment + 1);
      }
    }
  }
  const size_t spare_queries = FloatSegment<float>::kQueries * in.cache.key_size;
  const size_t query_floats = in.query_floats(batch.rows) + spare_queries, stride = segments * kSegment;
  float *queries = scratch.floats(query_floats + kRowsPerRound * stride), *scores = queries + query_floats;
  in.prepare(pool, batch, queries);
  for (size_t first = 0; first < choosing.size(); first += kRowsPerRound) {
    const int rows = std::min(kRowsPerRound, int(choosing.size() - first));
    // Segment by segment, so that a span's rows find its keys in the processor's cache.
    pool.run(segments * rows, [&](int task) {
      const int index = task / rows, row = choosing[first + task % rows];
      const Span& span = batch.span_of(row);
      if (index * kSegment > span.position(row)) return;
      with_type(in.cache.type, [&]<class T>(T) {
        score_segment<T>(*this, span, row, queries + in.query_offset(batch.rows, 0, row), index,
                         scores + task % rows * stride + index * kSegment);
      });
    });
    pool.run(rows, [&](int task) {
      const int row = choosing[first + task];
      select(scores + task * stride, batch.span_of(row).position(row) + 1, top, out + size_t(row) * top);
    });
  }
}

}  // namespace STANCHION_ISA
