#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace STANCHION_ISA {

constexpr int kSample = -1;     // as a target: draw the token
constexpr int kNotFinite = -1;  // as a result: the logits hold NaN or infinity
constexpr int kNoToken = -2;    // as a result: the mask allows nothing

// What to do with one row of logits. The fields are those of stanchion.types.step.
struct Draw {
  int target;
  int top_logprobs;
  uint64_t seed;
  int choice;
  int position;
  double temperature;
  int top_k;
  double top_p, min_p;
  double repetition_penalty, frequency_penalty, presence_penalty;
  int prompt_length;
  std::span<const int32_t> history;
  std::span<const int32_t> bias_ids;
  std::span<const float> bias_values;
  std::span<const uint8_t> mask;
  bool wants_logprobs = true;  // if not, the result has only its token
};

// Logprobs and rank come from the raw logits, before any penalty, mask or temperature.
struct Drawn {
  int token = kNotFinite;
  float logprob = 0;
  int rank = 0;
  std::vector<int> top_ids;
  std::vector<float> top_logprobs;
};

Drawn draw_token(const float* logits, int vocabulary, const Draw& draw);

}  // namespace STANCHION_ISA
