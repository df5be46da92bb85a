// Mixtures of experts. A row's routes are its chosen experts, ascending, and then their weights.
#pragma once

#include "linear.h"

namespace STANCHION_ISA {

// The fields are those of stanchion.ops.protocol.Router.
struct Router {
  int experts, chosen;
  bool sigmoid;
  const float* bias;  // or null
  int groups, chosen_groups, group_top;
  bool normalise;
  float scale;

  void route(const float* logits, float* routes) const;
};

// Puts each row through its chosen experts, and reads no others. `x` holds `slots` inputs a row:
// one for all of them, or one each.
struct ExpertLinear {
  std::vector<Matrix> experts;
  int chosen, slots;
  const float* routes;
  const float* x;
  float* out;

  void run(Pool& pool, Scratch& scratch, int rows) const;
};

// out = residual + the weighted sum of one row's expert outputs, in the order of its routes.
void mix_experts(const float* outputs, const float* routes, int chosen, int width,
                 const float* residual, float* out);

}  // namespace STANCHION_ISA
