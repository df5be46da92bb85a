// Binds the weights, the cache and the tables that programs read.
#include "binding.h"

namespace STANCHION_ISA {
namespace {

using Bytes = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
template <class T>
using Table = nb::ndarray<const T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

template <class Stored>
void place(Stored& stored, nb::handle storage) {
  const Bytes view = nb::cast<Bytes>(storage, /*convert=*/false);
  require(view.size() >= stored.bytes(), "the storage is too small");
  stored.data = view.data();
}

void make_matrix(Matrix* self, Format format, int outputs, int inputs, bool gated, int group,
                 bool round_inputs) {
  require(outputs >= 0 && inputs > 0, "a matrix needs inputs");
  require(is_float(format) || (group > 0 && group % kIntegerBlock == 0),
          "a group must be a multiple of 32");
  new (self) Matrix{format, outputs, inputs, gated, is_float(format) ? inputs : group, round_inputs};
}

void write_rows(const Matrix& self, Pool& pool, int first, Table<uint8_t> values,
                Table<float> scales, Table<uint8_t> zeros) {
  const size_t rows = values.shape(0), groups = is_float(self.format) ? 0 : self.groups();
  require(self.data, "place() has not been called");
  require(self.starts.empty(), "the matrix has been squeezed");
  require(first >= 0 && first + rows <= size_t(self.stored_rows()) &&
              values.shape(1) == size_t(self.inputs) * ceil_div(bits_of(self.format), 8) &&
              scales.size() == rows * groups && zeros.size() == rows * groups,
          "the rows do not fit the matrix");
  nb::gil_scoped_release unlocked;
  self.write_rows(pool, first, {int(rows), values.data(), scales.data(), zeros.data()});
}

void make_norm(Norm* self, nb::handle weight, nb::handle bias, float epsilon) {
  const size_t width = nb::len(weight);
  new (self) Norm{int(width), epsilon, floats_of(weight, width),
                  bias.is_none() ? nullptr : floats_of(bias, width)};
}

void make_cache(Cache* self, FloatType type, int pages, int page_size, int kv_heads, int key_size,
                int value_size, bool values_in_keys) {
  require(std::min({pages, page_size, kv_heads, value_size}) > 0 && value_size <= key_size,
          "a cache needs positive sizes, and values no wider than keys");
  new (self) Cache{type, pages, page_size, kv_heads, key_size, value_size, values_in_keys};
}

void make_positions(Positions* self, nb::handle rotations, nb::handle scales, bool interleaved,
                    int window, int chunk) {
  const Floats table = nb::cast<Floats>(rotations, /*convert=*/false);
  require(table.ndim() == 3 && table.shape(1) == 2 && table.size() > 0 && window > 0 && chunk > 0,
          "rotations are [positions, 2, pairs], and the window and chunk are positive");
  const size_t count = nb::len(scales);
  new (self) Positions{table.data(), int(table.shape(0)), int(2 * table.shape(2)),
                       floats_of(scales, count), int(count), interleaved, window, chunk};
}

}  // namespace

void bind_storage(nb::module_& m) {
  nb::enum_<FloatType>(m, "FloatType")
      .value("float32", FloatType::float32)
      .value("float16", FloatType::float16)
      .value("bfloat16", FloatType::bfloat16);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("fp8", Format::fp8)
      .value("int8", Format::int8)
      .value("int4", Format::int4);

  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("place", place<Matrix>, nb::keep_alive<1, 2>())
      .def("write_rows", write_rows)
      .def("squeeze", &Matrix::squeeze, nb::call_guard<nb::gil_scoped_release>())
      .def("set_bias",
           [](Matrix& self, nb::handle bias) { self.bias = floats_of(bias, self.stored_rows()); },
           nb::keep_alive<1, 2>());
  nb::class_<Norm>(m, "Norm").def("__init__", make_norm, nb::arg(), nb::arg().none(), nb::arg(),
                                  nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Cache>(m, "Cache")
      .def("__init__", make_cache)
      .def_prop_ro("bytes", &Cache::bytes)
      .def("place", place<Cache>, nb::keep_alive<1, 2>());
  nb::class_<Positions>(m, "Positions")
      .def("__init__", make_positions, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
}

}  // namespace STANCHION_ISA
