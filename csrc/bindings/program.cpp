// Binds the recording and running of programs. Buffers are [max_rows, width] arrays.
#include "binding.h"

namespace STANCHION_ISA {
namespace {

// A program with the Python objects that its calls point into.
struct Recording {
  Program program;
  nb::list owners;

  Recording(Pool& pool, int max_rows) : program(pool, max_rows) {}

  float* floats(nb::handle array, size_t count) {
    owners.append(array);
    return floats_of(array, count);
  }

  float* rows(nb::handle array, size_t width) {
    require(width_of(array) == width, "a buffer has the wrong width");
    return floats(array, width * program.max_rows());
  }

  template <class T>
  const T& hold(nb::handle object) {
    owners.append(object);
    const T& value = nb::cast<const T&>(object);
    if constexpr (requires { value.data; }) require(value.data, "place() has not been called");
    return value;
  }

  Norm norm(nb::handle object, int width) {
    if (object.is_none()) return {};
    require(hold<Norm>(object).width == width, "a norm has the wrong width");
    return nb::cast<Norm>(object);
  }

  std::vector<Matrix> alike(nb::list objects) {
    std::vector<Matrix> matrices;
    for (nb::handle object : objects) {
      matrices.push_back(hold<Matrix>(object));
      require(matrices.back().inputs == matrices[0].inputs &&
                  matrices.back().outputs == matrices[0].outputs,
              "the matrices must have one shape");
    }
    require(!matrices.empty(), "there must be a matrix");
    return matrices;
  }

  static size_t width_of(nb::handle array) {
    const Floats view = nb::cast<Floats>(array, /*convert=*/false);
    require(view.ndim() == 2, "a buffer must be a matrix");
    return view.shape(1);
  }
};

using nb::handle;

void embed(Recording& self, handle matrix, handle out) {
  const Matrix& table = self.hold<Matrix>(matrix);
  self.program.embed(table, self.rows(out, table.inputs));
}

void norm(Recording& self, handle x, handle weights, handle out) {
  const Norm& norm = self.hold<Norm>(weights);
  self.program.norm(self.rows(x, norm.width), norm, self.rows(out, norm.width));
}

void linear(Recording& self, handle x, handle weights, handle residual, handle out) {
  const Matrix& matrix = self.hold<Matrix>(weights);
  self.program.linear(self.rows(x, matrix.inputs), matrix,
                      residual.is_none() ? nullptr : self.rows(residual, matrix.outputs),
                      self.rows(out, matrix.outputs));
}

void head_linear(Recording& self, handle x, nb::list weights, handle out) {
  const std::vector<Matrix> heads = self.alike(weights);
  const size_t size = self.width_of(x) / heads.size();
  require(size >= size_t(heads[0].inputs), "a head is narrower than its matrix");
  self.program.head_linear(self.rows(x, heads.size() * size), size, heads,
                           self.rows(out, heads.size() * heads[0].outputs));
}

void attend(Recording& self, handle qkv, handle stored, handle tables, int heads, handle query_norm,
            handle key_norm, handle out) {
  const Cache& cache = self.hold<Cache>(stored);
  const Positions& positions = self.hold<Positions>(tables);
  require(heads > 0 && heads % cache.kv_heads == 0, "KV heads must divide the heads");
  require(cache.key_size == positions.width && cache.value_size == cache.key_size,
          "keys, values and rotations must have one size");
  const size_t size = cache.key_size, width = (heads + 2 * cache.kv_heads) * size;
  const float *queries = self.rows(qkv, width), *keys = queries + heads * size;
  self.program.attend({cache, positions, heads,
                       {}, {queries, width, size, self.norm(query_norm, cache.key_size)},
                       {}, {keys, width, size, self.norm(key_norm, cache.key_size)},
                       {keys + cache.kv_heads * size, width, size},
                       self.rows(out, heads * size)});
}

void attend_latent(Recording& self, handle absorbed, handle queries, handle latent, handle stored,
                   handle tables, int heads, handle latent_norm, handle out) {
  const Cache& cache = self.hold<Cache>(stored);
  const Positions& positions = self.hold<Positions>(tables);
  require(heads > 0 && cache.kv_heads == 1 && cache.values_in_keys &&
              cache.key_size == cache.value_size + positions.width,
          "a latent cache has one head: the value, and then the rotated part");
  const size_t rank = cache.value_size, key = cache.key_size;
  const size_t query = self.width_of(queries) / heads;
  require(query >= size_t(positions.width), "a query is narrower than its rotation");
  const float* keys = self.rows(latent, key);
  self.program.attend({cache, positions, heads,
                       {self.rows(absorbed, heads * rank), heads * rank, rank},
                       {self.rows(queries, heads * query) + query - positions.width, heads * query, query},
                       {keys, key, 0, self.norm(latent_norm, cache.value_size)},
                       {keys + rank, key, 0},
                       {},
                       self.rows(out, heads * rank)});
}

void route(Recording& self, handle logits, handle spec, handle bias, handle out) {
  const int experts = field<int>(spec, "experts");
  const Router router{experts,
                      field<int>(spec, "chosen"),
                      spec.attr("scoring").equal(nb::str("sigmoid")),
                      bias.is_none() ? nullptr : self.floats(bias, experts),
                      field<int>(spec, "groups"),
                      field<int>(spec, "chosen_groups"),
                      field<int>(spec, "group_top"),
                      field<bool>(spec, "normalise"),
                      float(field<double>(spec, "scale"))};
  require(router.groups > 0 && experts % router.groups == 0 &&
              router.chosen_groups <= router.groups && router.group_top <= experts / router.groups &&
              router.chosen <= experts / router.groups * router.chosen_groups,
          "the router chooses more than there is");
  self.program.route(self.rows(logits, experts), router, self.rows(out, 2 * router.chosen));
}

void expert_linear(Recording& self, handle x, handle routes, nb::list weights, handle out) {
  const std::vector<Matrix> experts = self.alike(weights);
  const int chosen = int(self.width_of(routes) / 2), inputs = experts[0].inputs;
  const int slots = self.width_of(x) == size_t(inputs) ? 1 : chosen;
  self.program.expert_linear({experts, chosen, slots, self.rows(routes, 2 * chosen),
                              self.rows(x, slots * inputs),
                              self.rows(out, chosen * experts[0].outputs)});
}

void mix(Recording& self, handle outputs, handle routes, handle residual, handle out) {
  const int chosen = int(self.width_of(routes) / 2), width = int(self.width_of(residual));
  self.program.mix(self.rows(outputs, chosen * width), self.rows(routes, 2 * chosen), chosen, width,
                   self.rows(residual, width), self.rows(out, width));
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

void run(Recording& self, const Batch& batch) {
  nb::gil_scoped_release unlocked;
  self.program.run(batch);
}

}  // namespace

void bind_program(nb::module_& m) {
  constexpr nb::arg given;
  const auto optional = nb::arg().none();
  nb::class_<Recording>(m, "Program")
      .def(nb::init<Pool&, int>(), nb::keep_alive<1, 2>())
      .def("embed", embed)
      .def("norm", norm)
      .def("linear", linear, given, given, optional, given)
      .def("head_linear", head_linear)
      .def("attend", attend, given, given, given, given, optional, optional, given)
      .def("attend_latent", attend_latent)
      .def("route", route, given, given, optional, given)
      .def("expert_linear", expert_linear)
      .def("mix", mix)
      .def("run", [](Recording& self, nb::list spans) { run(self, read_batch(spans)); })
      .def("run_rows", [](Recording& self, size_t rows) { run(self, {{}, std::vector<int>(rows)}); });
}

}  // namespace STANCHION_ISA
