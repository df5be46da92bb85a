// Mixtures of experts. A row's routes are its chosen experts, ascending, and then their weights.
#pragma once

#include "linear.h"

namespace STANCHION_ISA {

// The fields are those of stanchion.ops.Router.
struct Router {
  int experts, chosen;
  bool is_sigmoid;
  const float* bias;  // or null
  int groups, chosen_groups, group_top;
  bool normalise;
  float scale;
  const float* expert_scales = nullptr;  // or null

  void route(const float* logits, float* routes) const;
};

// Puts each row through its chosen experts, and reads no others. `x` holds `slots` inputs a row:
// one for all of them, or one each.
struct ExpertLinear {
  std::vector<Matrix> experts;
  Activation activation;
  int chosen, slots;
  const float* routes;
  const float* x;
  float* out;

  void run(Pool& pool, Scratch& scratch, const Batch& batch) const;
};

// The weighted sum of one row's expert outputs, in the order of its routes, plus any residual.
void mix_experts(const float* outputs, const float* routes, int chosen, int width,
                 const float* residual, float* out);

}  // namespace STANCHION_ISA
