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

  float* floats_or_null(nb::handle array, size_t count) {
    return array.is_none() ? nullptr : floats(array, count);
  }

  float* rows_or_null(nb::handle array, size_t width) {
    return array.is_none() ? nullptr : rows(array, width);
  }

  Columns columns(nb::handle array) {
    const size_t width = width_of(array);
    return {{rows(array, width), width}, int(width)};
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

bool is(handle spec, const char* name, const char* value) { return spec.attr(name).equal(nb::str(value)); }

Activation read_activation(handle spec) {
  if (spec.is_none()) return {};
  using enum Activation::Kind;
  constexpr std::pair<const char*, Activation::Kind> kKinds[] = {
      {"silu", silu},       {"gelu", gelu},       {"relu2", relu2},
      {"sigmoid", sigmoid}, {"softcap", softcap}, {"clamped_swiglu", clamped_swiglu},
      {"gelu_erf", gelu_erf}};
  for (const auto& [name, kind] : kKinds) {
    if (is(spec, "kind", name)) return {kind, float(field<double>(spec, "limit"))};
  }
  throw std::invalid_argument("there is no such activation");
}

void embed(Recording& self, handle matrix, int first, int table_rows, std::optional<int> axis, handle out) {
  const Matrix& held = self.hold<Matrix>(matrix);
  self.program.embed(held, first, table_rows, axis, self.rows(out, held.inputs));
}

void norm(Recording& self, handle x, handle weights, handle out) {
  const Norm& norm = self.hold<Norm>(weights);
  const size_t heads = self.width_of(x) / norm.width, width = heads * norm.width;
  self.program.norm(self.rows(x, width), int(heads), norm, self.rows(out, width));
}

void combine(Recording& self, handle x, Columns y, bool multiplies, Activation activation, handle out) {
  const Columns all = self.columns(x);
  require(y.count == all.count || y.count == 1, "the widths do not match");
  self.program.combine(all, y, multiplies, activation, self.rows(out, all.count));
}

void combine_rows(Recording& self, handle x, handle y, bool multiplies, handle out) {
  combine(self, x, self.columns(y), multiplies, {}, out);
}

void scale(Recording& self, handle x, handle factors, handle activation, handle out) {
  const size_t count = nb::len(factors);
  combine(self, x, {{self.floats(factors, count), 0}, int(count)}, true, read_activation(activation), out);
}

void clamp(Recording& self, handle x, float low, float high, handle out) {
  const Columns all = self.columns(x);
  self.program.clamp(all, low, high, self.rows(out, all.count));
}

// Each part is a buffer, its first column, and a number of columns.
void join(Recording& self, nb::list parts, handle out) {
  std::vector<Columns> runs;
  size_t width = 0;
  for (handle part : parts) {
    const Columns all = self.columns(part[0]);
    const int first = nb::cast<int>(part[1]), count = nb::cast<int>(part[2]);
    require(first >= 0 && count >= 0 && count <= all.count - first, "a column is outside its buffer");
    runs.push_back({{all.rows.data + first, all.rows.stride}, count});
    width += count;
  }
  self.program.join(runs, self.rows(out, width));
}

void pool_rows(Recording& self, handle x, bool is_mean, handle out) {
  const Columns all = self.columns(x);
  self.program.pool_rows(all, is_mean, self.rows(out, all.count));
}

void linear(Recording& self, handle x, handle weights, handle activation, handle residual, handle out) {
  const Matrix& matrix = self.hold<Matrix>(weights);
  self.program.linear(self.rows(x, matrix.inputs), matrix, read_activation(activation),
                      self.rows_or_null(residual, matrix.outputs), self.rows(out, matrix.outputs));
}

void head_linear(Recording& self, handle x, nb::list weights, handle out) {
  const std::vector<Matrix> heads = self.alike(weights);
  const size_t size = self.width_of(x) / heads.size();
  require(size >= size_t(heads[0].inputs), "a head is narrower than its matrix");
  self.program.head_linear(self.rows(x, heads.size() * size), size, heads,
                           self.rows(out, heads.size() * heads[0].outputs));
}

// Queries that come without keys and values read what another op has stored.
void attend(Recording& self, handle qkv, handle stored, handle tables, int heads, nb::list norms,
            handle sinks, bool joins, handle out) {
  const Cache& cache = self.hold<Cache>(stored);
  AttentionInputs in{cache, self.hold<Positions>(tables), heads, {}};
  require(heads > 0 && heads % cache.kv_heads == 0, "KV heads must divide the heads");
  require(cache.key_size >= in.positions.width && cache.value_size == cache.key_size && !cache.values_in_keys,
          "keys and values must have one size, and rotations no more");
  const size_t size = cache.key_size;
  const bool stores = self.width_of(qkv) != heads * size;
  const size_t width = (heads + 2 * cache.kv_heads * stores) * size;
  const float* rows = self.rows(qkv, width);
  const auto from = [&](int head, handle norm) {
    return Heads{rows + head * size, width, size, self.norm(norm, cache.key_size)};
  };
  in.queries.main = from(0, norms[0]);
  if (stores) in.keys.main = from(heads, norms[1]), in.values = from(heads + cache.kv_heads, norms[2]);
  self.program.attend({in, self.rows(out, heads * size), self.floats_or_null(sinks, heads), nullptr, 0, joins});
}

void attend_latent(Recording& self, handle absorbed, handle queries, handle latent, handle stored,
                   handle tables, int heads, handle latent_norm, handle selection, handle out) {
  const Cache& cache = self.hold<Cache>(stored);
  const Positions& positions = self.hold<Positions>(tables);
  require(heads > 0 && cache.kv_heads == 1 && cache.values_in_keys &&
              cache.key_size == cache.value_size + positions.width,
          "a latent cache has one head: the value, and then the rotated part");
  const size_t rank = cache.value_size, key = cache.key_size;
  const size_t query = self.width_of(queries) / heads;
  require(query >= size_t(positions.width), "a query is narrower than its rotation");
  const float* keys = self.rows(latent, key);
  const AttentionInputs in{
      cache, positions, heads,
      {{self.rows(absorbed, heads * rank), heads * rank, rank},
       {self.rows(queries, heads * query) + query - positions.width, heads * query, query}},
      {{keys, key, 0, self.norm(latent_norm, cache.value_size)}, {keys + rank, key, 0}}};
  const int top = selection.is_none() ? 0 : int(self.width_of(selection));
  require(selection.is_none() || (top > 0 && std::min(positions.window, positions.chunk) >= positions.count),
          "a selection must list a position, and goes with no window or chunk");
  self.program.attend({in, self.rows(out, heads * rank), nullptr, self.rows_or_null(selection, top), top});
}

void select_keys(Recording& self, handle queries, handle key, handle weights, handle stored, handle tables,
           handle key_norm, handle out) {
  const Cache& cache = self.hold<Cache>(stored);
  const Positions& positions = self.hold<Positions>(tables);
  const size_t heads = self.width_of(weights), size = cache.key_size, top = self.width_of(out);
  require(heads > 0 && top > 0 && cache.kv_heads == 1 && cache.value_size == 0 &&
              cache.key_size >= positions.width && std::min(positions.window, positions.chunk) >= positions.count,
          "an indexer has one key head, and no values, window or chunk");
  const AttentionInputs in{cache, positions, int(heads),
                           {{self.rows(queries, heads * size), heads * size, size}},
                           {{self.rows(key, size), size, 0, self.norm(key_norm, cache.key_size)}}};
  self.program.index({in, self.rows(weights, heads), int(top), self.rows(out, top)});
}

void convolve(Recording& self, handle x, handle stored, handle spec, handle taps, handle bias, handle out) {
  const int channels = field<int>(spec, "channels"), kernel = field<int>(spec, "kernel");
  require(kernel > 0, "a convolution needs a tap");
  self.program.convolve({self.hold<RecurrentCache>(stored), channels, kernel,
                         self.floats(taps, size_t(kernel) * channels), self.floats_or_null(bias, channels),
                         read_activation(spec.attr("activation")), self.rows(x, channels),
                         self.rows(out, channels)});
}

void scan(Recording& self, handle qkv, handle gates, handle stored, handle spec, handle log_rate,
          handle step_bias, handle skip, handle out) {
  const int heads = field<int>(spec, "heads");
  Scan op{self.hold<RecurrentCache>(stored), is(spec, "rule", "delta"), heads,
          field<int>(spec, "key_heads"), field<int>(spec, "key_size"), field<int>(spec, "value_size"),
          self.floats(log_rate, heads), self.floats(step_bias, heads), self.floats_or_null(skip, heads)};
  require(std::min({op.key_heads, op.key_size, op.value_size}) > 0 && heads % op.key_heads == 0,
          "a scan needs positive sizes, and key heads that divide its heads");
  op.qkv = self.rows(qkv, op.qkv_width());
  op.gates = self.rows(gates, op.gate_width());
  op.out = self.rows(out, heads * op.value_size);
  self.program.scan(op);
}

void route(Recording& self, handle logits, handle spec, handle bias, handle expert_scales, handle out) {
  const int experts = field<int>(spec, "experts");
  const Router router{experts,
                      field<int>(spec, "chosen"),
                      is(spec, "scoring", "sigmoid"),
                      self.floats_or_null(bias, experts),
                      field<int>(spec, "groups"),
                      field<int>(spec, "chosen_groups"),
                      field<int>(spec, "group_top"),
                      field<bool>(spec, "normalise"),
                      float(field<double>(spec, "scale")),
                      self.floats_or_null(expert_scales, experts)};
  require(router.groups > 0 && experts % router.groups == 0 &&
              router.chosen_groups <= router.groups && router.group_top <= experts / router.groups &&
              router.chosen <= experts / router.groups * router.chosen_groups,
          "the router chooses more than there is");
  self.program.route(self.rows(logits, experts), router, self.rows(out, 2 * router.chosen));
}

void expert_linear(Recording& self, handle x, handle routes, nb::list weights, handle activation,
                   handle out) {
  const std::vector<Matrix> experts = self.alike(weights);
  const int chosen = int(self.width_of(routes) / 2), inputs = experts[0].inputs;
  const int slots = self.width_of(x) == size_t(inputs) ? 1 : chosen;
  self.program.expert_linear({experts, read_activation(activation), chosen, slots, self.rows(routes, 2 * chosen),
                              self.rows(x, slots * inputs),
                              self.rows(out, chosen * experts[0].outputs)});
}

void mix(Recording& self, handle outputs, handle routes, handle residual, handle out) {
  const int chosen = int(self.width_of(routes) / 2), width = int(self.width_of(out));
  self.program.mix(self.rows(outputs, chosen * width), self.rows(routes, 2 * chosen), chosen, width,
                   self.rows_or_null(residual, width), self.rows(out, width));
}

Span read_span(handle span, int first_row, int rows) {
  const auto coordinates = packed_field<Coordinates>(span, "coordinates");
  Span read{field<int>(span, "start"), first_row, rows, field<std::vector<std::vector<int>>>(span, "tables"),
            {}, {coordinates.begin(), coordinates.end()}};
  for (const auto& [start, end] : field<std::vector<std::pair<int, int>>>(span, "joined")) {
    read.joined.push_back({start, end});
  }
  return read;
}

// The head's rows have no spans.
void run(Recording& self, nb::list spans, int rows, std::vector<int> slots) {
  Batch batch{rows, {}, {}, std::move(slots)};
  for (handle span : spans) {
    const auto tokens = field<std::vector<int>>(span, "tokens");
    batch.spans.push_back(read_span(span, int(batch.tokens.size()), int(tokens.size())));
    batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
  }
  if (!batch.spans.empty()) batch.rows = int(batch.tokens.size());
  nb::gil_scoped_release unlocked;
  self.program.run(batch);
}

}  // namespace

void bind_program(nb::module_& m) {
  constexpr nb::arg given;
  const auto optional = nb::arg().none();
  nb::class_<Recording>(m, "Program")
      .def(nb::init<Pool&, int>(), nb::keep_alive<1, 2>())
      .def("embed", embed, given, given, given, optional, given)
      .def("norm", norm)
      .def("combine", combine_rows)
      .def("scale", scale, given, given, optional, given)
      .def("clamp", clamp)
      .def("join", join)
      .def("pool_rows", pool_rows)
      .def("linear", linear, given, given, optional, optional, given)
      .def("head_linear", head_linear)
      .def("attend", attend, given, given, given, given, given, optional, given, given)
      .def("attend_latent", attend_latent, given, given, given, given, given, given, given, optional, given)
      .def("index", select_keys)
      .def("convolve", convolve, given, given, given, given, optional, given)
      .def("scan", scan, given, given, given, given, given, given, optional, given)
      .def("route", route, given, given, optional, optional, given)
      .def("expert_linear", expert_linear, given, given, given, optional, given)
      .def("mix", mix, given, given, optional, given)
      .def("run", run);
}

}  // namespace STANCHION_ISA
