// The Python face of the kernels. Python owns all memory; each array is checked here, once,
// and kept alive by whatever points into it.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "program.h"
#include "sample.h"

namespace nb = nanobind;

namespace STANCHION_ISA {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;
using ConstBytes = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

// A program with the Python objects that its calls point into.
struct Recording {
  Program program;
  nb::list owners;

  Recording(Pool& pool, int max_rows) : program(pool, max_rows) {}

  float* floats(nb::handle array, size_t count) {
    const Floats view = nb::cast<Floats>(array, /*convert=*/false);
    require(view.size() >= count, "a buffer is too small");
    owners.append(array);
    return view.data();
  }

  float* rows(nb::handle array, size_t width) { return floats(array, width * program.max_rows()); }

  template <class Stored>
  const Stored& stored(nb::handle object) {
    const Stored& value = nb::cast<const Stored&>(object);
    require(value.data != nullptr, "place() has not been called");
    owners.append(object);
    return value;
  }
};

template <class Stored>
void place(Stored& stored, nb::handle storage) {
  const Bytes view = nb::cast<Bytes>(storage, /*convert=*/false);
  require(view.size() >= stored.bytes(), "the storage is too small");
  stored.data = view.data();
}

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

// Views a bytes attribute, which lives as long as the frozen object that holds it.
template <class T>
std::span<const T> packed_field(nb::handle object, const char* name) {
  const nb::bytes bytes = field<nb::bytes>(object, name);
  return {static_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

Batch read_batch(nb::list spans) {
  Batch batch;
  for (nb::handle span : spans) {
    const auto tokens = field<std::vector<int>>(span, "tokens");
    batch.spans.push_back({field<int>(span, "start"), int(batch.tokens.size()), int(tokens.size()),
                           field<std::vector<int>>(span, "pages")});
    batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
  }
  return batch;
}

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
            packed_field<uint8_t>(row, "mask")};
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
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.append("avx512");
  }
  if (avx2) names.append("avx2");
#endif
  names.append("portable");
  return names;
}

void bind_storage(nb::module_& m) {
  nb::enum_<FloatType>(m, "FloatType")
      .value("float32", FloatType::float32)
      .value("float16", FloatType::float16)
      .value("bfloat16", FloatType::bfloat16);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__",
           [](Matrix* self, FloatType type, int outputs, int inputs, bool gated) {
             require(outputs > 0 && inputs > 0, "a matrix cannot be empty");
             new (self) Matrix{type, outputs, inputs, gated};
           })
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("place", place<Matrix>, nb::keep_alive<1, 2>())
      .def("write_rows", [](const Matrix& self, Pool& pool, int first, ConstBytes rows) {
        require(self.data != nullptr, "place() has not been called");
        require(first >= 0 && first + rows.shape(0) <= size_t(self.stored_rows()) &&
                    rows.shape(1) == self.inputs * size_of(self.type),
                "the rows do not fit the matrix");
        nb::gil_scoped_release unlocked;
        self.write_rows(pool, first, int(rows.shape(0)), rows.data());
      });

  nb::class_<Cache>(m, "Cache")
      .def("__init__",
           [](Cache* self, FloatType type, int pages, int page_size, int kv_heads, int head_size) {
             require(std::min({pages, page_size, kv_heads, head_size}) > 0 && head_size % 2 == 0,
                     "a cache needs positive sizes and an even head size");
             new (self) Cache{type, pages, page_size, kv_heads, head_size};
           })
      .def_prop_ro("bytes", &Cache::bytes)
      .def("place", place<Cache>, nb::keep_alive<1, 2>());
}

void bind_program(nb::module_& m) {
  nb::class_<Recording>(m, "Program")
      .def(nb::init<Pool&, int>(), nb::keep_alive<1, 2>())
      .def("embed",
           [](Recording& self, nb::handle matrix, nb::handle out) {
             const Matrix& table = self.stored<Matrix>(matrix);
             self.program.embed(table, self.rows(out, table.inputs));
           })
      .def("norm",
           [](Recording& self, nb::handle x, nb::handle weight, float epsilon, nb::handle out) {
             const int width = int(nb::len(weight));
             self.program.norm(self.rows(x, width), self.floats(weight, width), width, epsilon,
                               self.rows(out, width));
           })
      .def("linear",
           [](Recording& self, nb::handle x, nb::handle matrix, nb::handle bias,
              nb::handle residual, nb::handle out) {
             const Matrix& w = self.stored<Matrix>(matrix);
             self.program.linear({w, bias.is_none() ? nullptr : self.floats(bias, w.stored_rows()),
                                  self.rows(x, w.inputs),
                                  residual.is_none() ? nullptr : self.rows(residual, w.outputs),
                                  self.rows(out, w.outputs)});
           },
           nb::arg("x"), nb::arg("matrix"), nb::arg("bias").none(), nb::arg("residual").none(),
           nb::arg("out"))
      .def("attend",
           [](Recording& self, nb::handle qkv, nb::handle layer_cache, int heads, float scale,
              nb::handle rotations, nb::handle out) {
             const Cache& cache = self.stored<Cache>(layer_cache);
             require(heads > 0 && heads % cache.kv_heads == 0, "KV heads must divide the heads");
             const size_t size = cache.head_size, positions = nb::len(rotations);
             self.program.attend({cache, heads, scale, self.floats(rotations, positions * size),
                                  self.rows(qkv, (heads + 2 * cache.kv_heads) * size),
                                  self.rows(out, heads * size)},
                                 int(positions));
           })
      .def("run",
           [](Recording& self, nb::list spans) {
             const Batch batch = read_batch(spans);
             nb::gil_scoped_release unlocked;
             self.program.run(batch);
           })
      .def("run_rows", [](Recording& self, size_t rows) {
        const Batch batch{{}, std::vector<int>(rows)};
        nb::gil_scoped_release unlocked;
        self.program.run(batch);
      });
}

void bind(nb::module_& m) {
  nb::set_leak_warnings(false);  // a worker exits with its model still loaded
  m.attr("LANES") = kLanes;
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
