// The module of one instruction set, and the binding of the sampler.
#include "binding.h"
#include "sample.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace STANCHION_ISA {
namespace {

Draw read_draw(nb::handle row, int vocabulary) {
  const nb::object sampler = row.attr("sampler");
  Draw draw{field<int>(row, "target"),
            field<int>(row, "top_logprobs"),
            field<uint64_t>(sampler, "seed"),
            field<int>(sampler, "choice"),
            field<int>(row, "position"),
            field<double>(sampler, "temperature"),
            field<int>(sampler, "top_k"),
            field<double>(sampler, "top_p"),
            field<double>(sampler, "min_p"),
            field<double>(sampler, "repetition_penalty"),
            field<double>(sampler, "frequency_penalty"),
            field<double>(sampler, "presence_penalty"),
            field<int>(sampler, "prompt_length"),
            packed_field<int32_t>(row, "history"),
            packed_field<int32_t>(sampler, "bias_ids"),
            packed_field<float>(sampler, "bias_values"),
            packed_field<uint8_t>(row, "mask"),
            field<bool>(sampler, "wants_logprobs")};
  draw.history = draw.history.first(std::min(draw.history.size(), size_t(draw.position)));
  const auto is_token = [&](int id) { return 0 <= id && id < vocabulary; };
  require((draw.target == kSample || is_token(draw.target)) &&
              std::all_of(draw.history.begin(), draw.history.end(), is_token) &&
              std::all_of(draw.bias_ids.begin(), draw.bias_ids.end(), is_token),
          "a token is outside the vocabulary");
  require(draw.bias_ids.size() == draw.bias_values.size(), "each bias needs an id and a value");
  require(draw.mask.empty() || draw.mask.size() * 8 >= size_t(vocabulary), "a mask is too short");
  require(draw.top_logprobs >= 0, "top_logprobs is negative");
  return draw;
}

nb::list draw_tokens(Pool& pool, Floats logits, nb::list rows) {
  require(logits.ndim() == 2 && logits.shape(0) >= rows.size(), "each draw needs a row of logits");
  const int vocabulary = int(logits.shape(1));
  std::vector<Draw> draws;
  for (nb::handle row : rows) draws.push_back(read_draw(row, vocabulary));
  std::vector<Drawn> results(draws.size());
  {
    nb::gil_scoped_release unlocked;
    pool.run(int(draws.size()), [&](int row) {
      results[row] = draw_token(logits.data() + size_t(row) * vocabulary, vocabulary, draws[row]);
    });
  }
  nb::list tuples;
  for (const Drawn& d : results) {
    tuples.append(nb::make_tuple(d.token, d.logprob, d.rank, d.top_ids, d.top_logprobs));
  }
  return tuples;
}

// The builds that this processor can run, best first.
nb::list instruction_sets() {
  nb::list names;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni")) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.append("neon");
#elif defined(__aarch64__) && defined(__APPLE__)
  names.append("neon");
#endif
  names.append("portable");
  return names;
}

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // a worker exits with its model still loaded
  m.attr("LANES") = kLanes;
  m.attr("LOGICAL_LANES") = kLogicalLanes;
  m.def("instruction_sets", instruction_sets);
  m.def("draw_tokens", draw_tokens);
  nb::class_<Pool>(m, "Pool").def(nb::init<int>()).def_prop_ro("progress", &Pool::progress);
  bind_storage(m);
  bind_program(m);
}

}  // namespace
}  // namespace STANCHION_ISA

// Two levels, so that STANCHION_ISA is expanded before it is pasted.
#define STANCHION_PASTE_MODULE(isa) NB_MODULE(_##isa, m) { isa::bind(m); }
#define STANCHION_MODULE(isa) STANCHION_PASTE_MODULE(isa)
STANCHION_MODULE(STANCHION_ISA)
