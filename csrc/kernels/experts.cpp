#include "experts.h"

namespace STANCHION_ISA {
namespace {

// Calls take(i) for the `count` best values that are still open, and closes them. Ties go to the
// lower index. Whatever NaNs there are, the indexes are distinct and valid.
template <class Take>
void take_best(const float* values, char* open, int size, int count, Take take) {
  while (count-- > 0) {
    int best = -1;
    for (int i = 0; i < size; i++) {
      if (open[i] && (best < 0 || values[i] > values[best])) best = i;
    }
    open[best] = false;
    take(best);
  }
}

}  // namespace

void Router::route(const float* logits, float* routes) const {
  thread_local Scratch scratch;
  const int padded = round_up(experts, kLanes), size = experts / groups;
  float* scores = scratch.floats(2 * padded + groups);
  float *biased = scores + padded, *group_scores = biased + padded;
  const float peak = maximum(logits, experts);
  const float total = sum(experts, [&](int i) {
    const Vec x = load_first(logits + i, experts - i, -kInfinity);
    const Vec score = is_sigmoid ? sigmoid(x) : exp(x - peak);
    store(scores + i, score);
    return score;
  });
  for (int i = 0; i < experts; i++) {
    if (!is_sigmoid) scores[i] /= total;
    biased[i] = bias ? scores[i] + bias[i] : scores[i];
  }

  thread_local std::vector<char> open, open_groups;
  open.assign(experts, true);
  for (int group = 0; group < groups; group++) {
    const float* own = biased + group * size;
    group_scores[group] = 0;
    take_best(own, &open[group * size], size, group_top, [&](int i) { group_scores[group] += own[i]; });
  }
  open.assign(experts, false);
  open_groups.assign(groups, true);
  take_best(group_scores, open_groups.data(), groups, chosen_groups,
            [&](int group) { std::fill_n(&open[group * size], size, true); });
  float* next = routes;
  take_best(biased, open.data(), experts, chosen, [&](int i) { *next++ = float(i); });
  std::sort(routes, routes + chosen);

  float kept = 0;
  for (int i = 0; i < chosen; i++) kept += scores[int(routes[i])];
  for (int i = 0; i < chosen; i++) {
    const float score = scores[int(routes[i])];
    routes[chosen + i] = (normalise ? score / (kept + 1e-20f) : score) * scale;
    if (expert_scales) routes[chosen + i] *= expert_scales[int(routes[i])];
  }
}

void ExpertLinear::run(Pool& pool, Scratch& scratch, const Batch& batch) const {
  const int rows = batch.rows;
  // Sorts the (row, slot) pairs by expert, so that each expert's weights are read once.
  const auto expert_of = [&](int pair) {
    const float index = routes[pair / chosen * 2 * chosen + pair % chosen];
    return index >= 0 && index < float(experts.size()) ? int(index) : 0;
  };
  std::vector<int> ends(experts.size() + 1), targets(rows * chosen), sources(rows * chosen);
  std::vector<int> adapters(batch.slots.size() * chosen);
  for (int pair = 0; pair < rows * chosen; pair++) ends[expert_of(pair) + 1]++;
  for (size_t expert = 1; expert < ends.size(); expert++) ends[expert] += ends[expert - 1];
  for (int pair = 0; pair < rows * chosen; pair++) {
    const int place = ends[expert_of(pair)]++;
    targets[place] = pair, sources[place] = pair * slots / chosen;
    if (!adapters.empty()) adapters[place] = batch.slots[pair / chosen];
  }
  std::vector<Product> products;
  for (int expert = 0, first = 0; expert < int(experts.size()); first = ends[expert++]) {
    const Matrix& matrix = experts[expert];
    products.push_back({&matrix,
                        ends[expert] - first,
                        {x, size_t(matrix.inputs), sources.data() + first},
                        {out, size_t(matrix.outputs), targets.data() + first},
                        activation,
                        {},
                        adapters.empty() ? nullptr : adapters.data() + first});
  }
  multiply(pool, scratch, products);
}

void mix_experts(const float* outputs, const float* routes, int chosen, int width,
                 const float* residual, float* out) {
  for (int i = 0; i < width; i += kLanes) {
    Vec total{};
    for (int slot = 0; slot < chosen; slot++) {
      const Vec output = load_first(outputs + size_t(slot) * width + i, width - i);
      total = fma(splat(routes[chosen + slot]), output, total);
    }
    store_first(out + i, residual ? total + load_first(residual + i, width - i) : total, width - i);
  }
}

}  // namespace STANCHION_ISA
