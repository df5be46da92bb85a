#include "sample.h"

#include <numeric>

#include "numerics.h"
#include "scratch.h"

namespace STANCHION_ISA {
namespace {

struct Candidate {
  float value;
  int id;
};
using Candidates = std::vector<Candidate>;

constexpr auto better = [](const Candidate& a, const Candidate& b) {
  return a.value > b.value || (a.value == b.value && a.id < b.id);
};

// Calls visit(id) in order for each value above `floor`, which `visit` may raise. The vector from i on is
// passed over unless may_matter(i).
template <class Visit, class Filter>
void scan_above(const float* values, int count, const float& floor, Visit visit, Filter may_matter) {
  for (int i = 0; i < count; i += kLanes) {
    if (!any_greater(load_first(values + i, count - i, -kInfinity), splat(floor)) || !may_matter(i)) continue;
    for (int id = i; id < std::min(count, i + kLanes); id++) {
      if (values[id] > floor) visit(id);
    }
  }
}

// The k best values above `floor`, in no order. Ties go to the lower id.
void keep_best(const float* values, int count, size_t k, float floor, Candidates& best) {
  const auto trim = [&] {
    std::nth_element(best.begin(), best.begin() + (k - 1), best.end(), better);
    best.resize(k);
    floor = best.back().value;
  };
  best.clear();
  const auto keep = [&](int id) {
    best.push_back({values[id], id});
    if (best.size() == 2 * k) trim();
  };
  scan_above(values, count, floor, keep, [](int) { return true; });
  if (best.size() > k) trim();
}

// Often that is all of them, so it has no branch for each. `room` holds `count`.
std::span<Candidate> keep_above(const float* values, int count, float floor, Candidate* room) {
  Candidate* end = room;
  for (int i = 0; i < count; i += kLanes) {
    if (!any_greater(load(values + i), splat(floor))) continue;
    STANCHION_UNROLL for (int id = i; id < i + kLanes; id++) *end = {values[id], id}, end += values[id] > floor;
  }
  return {room, end};
}

// A weight is at most 1. Its mass is an integer, so the order of a sum cannot matter.
constexpr float kMassOfOne = 0x1p40f;

int64_t mass(Candidate candidate) { return int64_t(candidate.value * kMassOfOne); }

// Of the weights above `floor`, in whole vectors. Few builds can convert those to 64 bits, so a mass comes in two parts.
int64_t mass_above(const float* weights, int count, float floor) {
  constexpr int kPart = 1 << 20, kRun = 1024 * kLanes;  // a run's parts sum within 32 bits
  int64_t total = 0;
  for (int begin = 0; begin < count; begin += kRun) {
    Ints upper{}, lower{};
    for (int i = begin; i < std::min(count, begin + kRun); i += kLanes) {
      const Vec weight = load(weights + i), scaled = (weight > floor ? weight : Vec{}) * (kMassOfOne / kPart);
      const Ints whole = truncated(scaled);
      upper += whole, lower += truncated((scaled - to_float(whole)) * float(kPart));
    }
    for (int lane = 0; lane < kLanes; lane++) total += int64_t(upper[lane]) * kPart + lower[lane];
  }
  return total;
}

int64_t nucleus_mass(int64_t total, double top_p) {
  return std::min(total, std::max(int64_t{1}, int64_t(std::ceil(top_p * double(total)))));
}

// The fewest best candidates that hold the `missing` mass. Only the bucket in which it is reached is sorted.
std::span<Candidate> keep_nucleus(std::span<Candidate> candidates, int64_t missing) {
  constexpr int kShift = 20, kBuckets = (std::bit_cast<uint32_t>(1.0f) >> kShift) + 1;
  const auto bucket = [](Candidate c) { return std::min(int(std::bit_cast<uint32_t>(c.value) >> kShift), kBuckets - 1); };
  if (candidates.empty()) return candidates;
  int64_t masses[kBuckets] = {};
  for (const Candidate c : candidates) masses[bucket(c)] += mass(c);
  int last = kBuckets - 1;
  while (masses[last] < missing) missing -= masses[last--];
  auto end = candidates.begin();
  for (const Candidate c : candidates) *end = c, end += bucket(c) >= last;
  auto cut = std::partition(candidates.begin(), end, [&](Candidate c) { return bucket(c) > last; });
  std::sort(cut, end, better);
  while (missing > 0) missing -= mass(*cut++);
  return {candidates.begin(), cut};
}

// The SplitMix64 finaliser, of one word or of each lane.
template <class T>
STANCHION_INLINE T scramble(T x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Gumbel argmax, written as the largest weight / E, where E = -ln(1 - u) is exponential noise.
// As E >= u, nearly every candidate loses before its logarithm is taken.
class Race {
 public:
  explicit Race(const Draw& draw)
      : key_(scramble(scramble<uint64_t>(draw.seed + kOdd) ^ (uint64_t(draw.choice) << 32 | uint32_t(draw.position)))) {}

  int among(std::span<const Candidate> candidates) {
    for (const Candidate candidate : candidates) enter(candidate);
    return winner_;
  }

  // Often that is all of them, so whole vectors are ruled out by the leading bits of their u.
  int above(const float* weights, int count, float floor) {
    using Longs = uint64_t __attribute__((vector_size(sizeof(Words))));
    Longs evens;
    for (int lane = 0; lane < kLanes / 2; lane++) evens[lane] = counter(2 * lane);
    scan_above(weights, count, floor, [&](int id) { enter({weights[id], id}); }, [&](int i) {
      const Longs even = evens + i * kOdd;
      const Ints leading = Ints(scramble(even) >> 40 | scramble(even + kOdd) >> 40 << 32);
      return any_greater(load(weights + i), to_float(leading) * float(best_ * 0x1p-24 * kSlack));
    });
    return winner_;
  }

 private:
  static constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
  static constexpr double kSlack = 0.5;  // so that rounding cannot decide

  uint64_t counter(int id) const { return key_ + kOdd * (id + 1); }

  STANCHION_INLINE void enter(Candidate candidate) {
    const auto [weight, id] = candidate;
    const double u = double(int64_t(scramble(counter(id)) >> 11 | 1)) * 0x1p-53;
    if (weight < best_ * u * kSlack) return;
    const double score = weight / -log(1 - u);
    if (score > best_ || (score == best_ && id < winner_)) best_ = score, winner_ = id;
  }

  const uint64_t key_;
  double best_ = 0;
  int winner_ = kNoToken;
};

void penalise(float* scores, int vocabulary, const Draw& draw) {
  // Per token: bit 0 if seen at all, and above it how often it was generated. Zero between calls.
  thread_local std::vector<int> seen;
  seen.resize(vocabulary);
  for (int i = 0; i < int(draw.history.size()); i++) {
    int& entry = seen[draw.history[i]];
    entry = (entry | 1) + (i >= draw.prompt_length ? 2 : 0);
  }
  for (const int id : draw.history) {
    if (seen[id] == 0) continue;
    const int generated = seen[id] >> 1;
    seen[id] = 0;
    double score = scores[id];
    score = score > 0 ? score / draw.repetition_penalty : score * draw.repetition_penalty;
    if (generated > 0) score -= draw.frequency_penalty * generated + draw.presence_penalty;
    scores[id] = float(std::clamp(score, -1e30, 1e30));  // any positive penalty is valid
  }
}

void apply_mask(float* scores, int vocabulary, std::span<const uint8_t> mask) {
  for (int byte = 0; byte < int(mask.size()); byte++) {
    if (mask[byte] == 0xff) continue;
    for (int id = byte * 8; id < std::min(vocabulary, byte * 8 + 8); id++) {
      if (!(mask[byte] >> id % 8 & 1)) scores[id] = -kInfinity;
    }
  }
}

// The logits with the draw's bias, penalties and mask, in `room` if it has any of those.
const float* adjusted(const float* logits, int vocabulary, const Draw& draw, float* room) {
  if (draw.bias_ids.empty() && draw.history.empty() && draw.mask.empty()) return logits;
  std::copy_n(logits, vocabulary, room);
  for (size_t i = 0; i < draw.bias_ids.size(); i++) room[draw.bias_ids[i]] += draw.bias_values[i];
  penalise(room, vocabulary, draw);
  apply_mask(room, vocabulary, draw.mask);
  return room;
}

int sample(const float* logits, int vocabulary, const Draw& draw, Candidates& candidates) {
  thread_local Scratch scratch;
  const int padded = round_up(vocabulary, kLanes);
  float* weights = scratch.floats(padded);
  const float* scores = adjusted(logits, vocabulary, draw, weights);
  if (draw.temperature == 0 || draw.top_k == 1) {
    keep_best(scores, vocabulary, 1, -kInfinity, candidates);
    return candidates.empty() ? kNoToken : candidates[0].id;
  }
  const float peak = maximum(scores, vocabulary), inverse_temperature = float(1 / draw.temperature);
  if (peak == -kInfinity) return kNoToken;
  const auto weigh = [=](Vec score) { return exp((score - peak) * inverse_temperature); };
  // The best weight is 1, so min_p is a bound on the weight itself.
  const float floor = std::nextafter(float(draw.min_p), 0.0f);
  if (draw.top_k > 0) {
    keep_best(scores, vocabulary, draw.top_k, -kInfinity, candidates);
    for (Candidate& each : candidates) each.value = weigh(splat(each.value))[0];
    std::erase_if(candidates, [=](Candidate each) { return !(each.value > floor); });
    if (draw.top_p >= 1) return Race(draw).among(candidates);
    const int64_t total = std::transform_reduce(candidates.begin(), candidates.end(), int64_t{0}, std::plus{}, mass);
    return Race(draw).among(keep_nucleus(candidates, nucleus_mass(total, draw.top_p)));
  }
  for (int i = 0; i < padded; i += kLanes) store(weights + i, weigh(load_first(scores + i, vocabulary - i, -kInfinity)));
  if (draw.top_p >= 1) return Race(draw).above(weights, padded, floor);
  const int64_t total = mass_above(weights, padded, floor), inside = nucleus_mass(total, draw.top_p);
  // Tokens this light lie outside the nucleus, since all of them together cannot outweigh what it leaves out.
  // The half is for rounding.
  const float light = float((total - inside) / vocabulary / 2) / kMassOfOne;
  thread_local Candidates room;
  room.resize(padded);
  return Race(draw).among(keep_nucleus(keep_above(weights, padded, std::max(floor, light), room.data()), inside));
}

int count_above(const float* values, int count, float floor) {
  Ints above{};
  for (int i = 0; i < count; i += kLanes) {
    above -= load_first(values + i, count - i, -kInfinity) > floor;
  }
  int total = 0;
  for (int lane = 0; lane < kLanes; lane++) total += above[lane];
  return total;
}

}  // namespace

Drawn draw_token(const float* logits, int vocabulary, const Draw& draw) {
  thread_local Candidates candidates;
  Drawn drawn;
  if (!std::isfinite(magnitude_of(logits, vocabulary))) return drawn;
  drawn.token = draw.target == kSample ? sample(logits, vocabulary, draw, candidates) : draw.target;
  if (drawn.token == kNoToken || !draw.wants_logprobs) return drawn;

  const float peak = maximum(logits, vocabulary);
  const float total = sum(vocabulary, [&](int i) { return exp(load_first(logits + i, vocabulary - i, -kInfinity) - peak); });
  const double normaliser = peak + log(total);
  const auto logprob = [&](int id) {
    return float(std::max(logits[id] - normaliser, double(std::numeric_limits<float>::lowest())));
  };
  drawn.logprob = logprob(drawn.token);
  drawn.rank = 1 + count_above(logits, vocabulary, logits[drawn.token]);
  if (draw.top_logprobs == 0) return drawn;
  keep_best(logits, vocabulary, draw.top_logprobs, -kInfinity, candidates);
  std::sort(candidates.begin(), candidates.end(), better);
  for (const Candidate& top : candidates) {
    drawn.top_ids.push_back(top.id);
    drawn.top_logprobs.push_back(logprob(top.id));
  }
  return drawn;
}

}  // namespace STANCHION_ISA
