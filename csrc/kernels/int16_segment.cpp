// Attention over one segment of an int16 cache. Queries and softmax weights are rounded to meet it.
#include "int16.h"
#include "runs.h"

namespace STANCHION_ISA {
namespace {

class Int16Segment : Runs<uint32_t> {
 public:
  using Runs::kQueries, Runs::cold_passes;

  explicit Int16Segment(const Segment& segment)
      : Runs(segment), words_(segment.cache.key_words()), slots_(segment.cache.slots()) {
    const Cache cache = segment.cache;
    cut(segment, [&](const Run& run, int page, int slot) {
      // A pair that two runs of one page share goes with the first.
      const int first = run_count_ == 0 ? slot / 2 : ceil_div(slot, 2);
      values_[run_count_] = {cache.values<uint32_t>(page, segment.own.head) + first * value_size_,
                             run.offset + 2 * first - slot, ceil_div(slot + run.count, 2) - first};
    });
  }

  template <int Queries, bool Cold>
  void attend(const Query* queries, size_t rotation_stride) {
    const Visible keys{queries[0].visible.begin, queries[Queries - 1].visible.end};
    alignas(64) Scores scores[Queries];
    alignas(64) Weights weights[Queries];
    in_tiles(keys, [&](auto vectors, const Run* run) {
      score<Queries, vectors(), Cold>(queries, run->rotation * rotation_stride, run, scores);
    });
    weigh<Queries>(queries, keys, scores, weights);
    for (int column = 0; column < value_size_; column += kVectors * kLanes) {
      with_count<kVectors>(ceil_div(value_size_ - column, kLanes), [&](auto vectors) {
        mix<Queries, vectors(), Cold>(queries, weights, keys, column);
      });
    }
  }

 private:
  // Runs are mixed whole, so they reach this far past the keys that are weighed.
  static constexpr int kGuard = 2 * kLogicalLanes;

  // A run's values: `count` rows of words, each with two positions.
  struct Pairs {
    const uint32_t *values;
    int offset;  // of the first position, which may be -1
    int count;
  };

  // Hidden keys and the guards have levels of zero, so the values that they meet may be stale.
  struct alignas(64) Weights {
    int16_t held[kGuard + kSegment + kGuard];
    float scale;

    int16_t* levels() { return held + kGuard; }
  };

  template <int Queries, int Vectors, bool Cold>
  STANCHION_KERNEL void score(const Query* queries, size_t rotation, const Run* runs, Scores* scores) {
    Ints totals[Queries][Vectors] = {};
    const size_t stride = slots_, words = words_;
    Lookahead lookahead = lookahead_;
    size_t at = 0;
    // A segment outgrows the first-level cache, so each call fetches for the next.
    const uint32_t* later = std::min<const Run*>(runs + Vectors, runs_ + run_count_ - 1)->keys;
    for (size_t word = rotation; word < rotation + words; word++, at += stride) {
      Words keys[Vectors];
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) keys[v] = load_as<Words>(runs[v].keys + at);
      if (Cold) lookahead.fetch<sizeof keys>();
      prefetch<1>(later + at);
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        const Words query = splat_word(queries[q].factors + word);
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) totals[q][v] = dot_pairs(query, keys[v], totals[q][v]);
      }
    }
    if (Cold) lookahead.fetch<Vectors * sizeof(Words)>(), lookahead_.go_on_from(lookahead);  // the scales' share
    // In run order, so that a short run's spare lanes are overwritten by the next.
    STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
      const Words scales = load_as<Words>(runs[v].keys + at);
      const int offset = runs[v].offset;
      store(value_scales_ + offset, widen_half(scales, 1));
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
        store(scores[q] + offset, to_float(totals[q][v]) * widen_half(scales, 0));
      }
    }
  }

  // Rounds each key's share: its softmax weight times its value's scale. The queries go side by side,
  // since each pass ends in a long wait for its one number.
  template <int Queries>
  STANCHION_KERNEL void weigh(const Query* queries, Visible keys, Scores* scores, Weights* weights) const {
    const int begin = keys.begin / kLogicalLanes * kLogicalLanes, end = round_up(keys.end, kLogicalLanes);
    Vec best[Queries];
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      const Visible own = queries[q].visible;
      std::fill(scores[q] + begin, scores[q] + own.begin, -kInfinity);
      for (int i = own.end; i < end; i += kLanes) store(scores[q] + i, splat(-kInfinity));
      best[q] = splat(std::numeric_limits<float>::lowest());
    }
    for (int i = begin; i < end; i += kLanes) {
      STANCHION_UNROLL for (int q = 0; q < Queries; q++) best[q] = max(load(scores[q] + i), best[q]);
    }
    const auto larger = [](Vec a, Vec b) { return max(a, b); };
    float peaks[Queries];
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) peaks[q] = fold(best[q], larger);

    for (int q = 0; q < Queries; q++) {
      const float scale = queries[q].factors[key_size_ - 1], slope = scale * 1.44269504f, peak = peaks[q];
      Totals total, mass;
      Vec largest{};
      for (int i = begin; i < end; i += kLogicalLanes) {
        STANCHION_UNROLL for (int part = 0; part < Totals::kParts; part++) {
          float* at = scores[q] + i + part * kLanes;
          const Vec exponent = (load(at) - peak) * slope, power = coarse_exp2(exponent), least = splat(-40.0f);
          // Zero times a hidden value's scale could be NaN.
          const Vec share = zero_if_less(exponent, least, power * load(value_scales_ + i + part * kLanes));
          total.parts[part] += zero_if_less(exponent, least, power);
          mass.parts[part] += share, largest = max(share, largest);
          store(at, share);
        }
      }
      const Partial partial(queries[q].partial);
      partial.peak() = peak * scale, partial.total() = total.sum();
      // The total comes first, so that NaN passes through.
      const float least = std::max(mass.sum() * (1 / kShareTotal), fold(largest, larger) * (1 / kLargestShare));
      weights[q].scale = least + kTiny / kShareTotal;
    }

    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      int16_t* levels = weights[q].levels();
      std::fill_n(levels + begin - kGuard, kGuard, 0);
      std::fill_n(levels + end, kGuard, 0);
      store_levels(scores[q] + begin, end - begin, 1 / weights[q].scale, levels + begin);
    }
  }

  template <int Queries, int Vectors, bool Cold>
  STANCHION_KERNEL void mix(const Query* queries, Weights* weights, Visible keys, int column) {
    Ints totals[Queries][Vectors] = {};
    const size_t stride = value_size_;
    Lookahead lookahead = lookahead_;
    for (int run = int(run_at(keys.begin - 1) - runs_); run < run_count_ && runs_[run].offset < keys.end; run++) {
      const Pairs pairs = values_[run];
      const uint32_t* values = pairs.values + column;
      const uint8_t* levels = reinterpret_cast<const uint8_t*>(weights->levels() + pairs.offset);
      _Pragma("GCC unroll 1")
      for (int i = 0; i < pairs.count; i++, values += stride, levels += sizeof(uint32_t)) {
        Words both[Vectors];
        STANCHION_UNROLL for (int v = 0; v < Vectors; v++) both[v] = load_as<Words>(values + v * kLanes);
        if (Cold) lookahead.fetch<sizeof both>();
        prefetch<1>(values + Vectors * kLanes);
        STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
          const Words weight = splat_word(levels + q * sizeof(Weights));
          STANCHION_UNROLL for (int v = 0; v < Vectors; v++) totals[q][v] = dot_pairs(weight, both[v], totals[q][v]);
        }
      }
    }
    if (Cold) lookahead_.go_on_from(lookahead);
    STANCHION_UNROLL for (int q = 0; q < Queries; q++) {
      float* out = Partial(queries[q].partial).mix() + column;
      STANCHION_UNROLL for (int v = 0; v < Vectors; v++) {
        store(out + v * kLanes, to_float(totals[q][v]) * weights[q].scale);
      }
    }
  }

  const int words_, slots_;
  Pairs values_[kSegment];
  alignas(64) Scores value_scales_;
};

}  // namespace

void Segment::attend_int16(std::span<const Query> queries, size_t rotation_stride) const {
  attend_in_tiles(Int16Segment(*this), queries, rotation_stride);
}

}  // namespace STANCHION_ISA
