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
  require(is_float(format) || (group > 0 && group % block_of(format) == 0),
          "a group must be a multiple of its format's block");
  new (self) Matrix{format, outputs, inputs, gated, is_float(format) ? inputs : group, round_inputs};
}

void write_rows(const Matrix& self, Pool& pool, int first, Table<uint8_t> values,
                Table<uint8_t> scales, Table<uint8_t> zeros) {
  const size_t rows = values.shape(0), groups = is_float(self.format) ? 0 : self.groups();
  require(self.data, "place() has not been called");
  require(first >= 0 && first + rows <= size_t(self.stored_rows()) &&
              values.shape(1) == size_t(self.inputs) * ceil_div(bits_of(self.format), 8) &&
              scales.size() == rows * groups * (is_fp4(self.format) ? 1 : 4) &&
              zeros.size() == rows * groups,
          "the rows do not fit the matrix");
  nb::gil_scoped_release unlocked;
  self.write_rows(pool, first, {int(rows), values.data(), scales.data(), zeros.data()});
}

void set_order(Matrix& self, nb::ndarray<const int32_t, nb::c_contig, nb::device::cpu> order) {
  const auto is_input = [&](int k) { return 0 <= k && k < self.inputs; };
  require(order.size() == size_t(self.inputs) && std::all_of(order.data(), order.data() + self.inputs, is_input),
          "an order must name an input for each column");
  self.order = order.data();
}

void convert(Floats values, CacheType type, Bytes out) {
  require(values.size() % kLanes == 0 && out.size() == values.size() * size_of(type), "the values do not fit");
  with_type(type, [&]<class T>(T) {
    for (size_t i = 0; i < values.size(); i += kLanes) store(reinterpret_cast<T*>(out.data()) + i, load(values.data() + i));
  });
}

// Each piece is a tuple of an Adapter::Piece's fields. The caller keeps the memory alive.
void make_adapter(Adapter* self, CacheType type, int inputs, int ranks, Bytes a, nb::list pieces) {
  require(ranks % Adapter::kAbreast == 0 && a.size() == size_t(ranks) * round_up(inputs, kLogicalLanes) * size_of(type), "A has the wrong shape");
  Adapter adapter{type, ranks, a.data()};
  for (nb::handle fields : pieces) {
    const auto number = [&](int index) { return nb::cast<int>(fields[index]); };
    const Bytes b = nb::cast<Bytes>(fields[5], /*convert=*/false);
    const Adapter::Piece piece{number(0), number(1), number(2), number(3), number(4), b.data()};
    require(piece.ranks % Adapter::kAbreast == 0 && piece.first_rank >= 0 && piece.first_rank + piece.ranks <= ranks &&
                b.size() == size_t(piece.vectors) * piece.ranks * kLanes * size_of(type),
            "B has the wrong shape");
    adapter.pieces.push_back(piece);
  }
  new (self) Adapter(std::move(adapter));
}

void set_adapter(Matrix& self, size_t slot, const Adapter* adapter) {
  self.adapters->resize(std::max(self.adapters->size(), slot + 1));
  (*self.adapters)[slot] = adapter ? *adapter : Adapter{};
}

void make_norm(Norm* self, nb::handle weight, nb::handle bias, float epsilon, bool centred, int groups) {
  const size_t width = nb::len(weight);
  require(width > 0 && groups > 0 && width % groups == 0, "a norm's groups must divide its width");
  new (self) Norm{int(width), epsilon, floats_of(weight, width),
                  bias.is_none() ? nullptr : floats_of(bias, width), centred, groups};
}

void make_paging(Paging* self, int index, int pages, nb::handle group) {
  const nb::object reach = group.attr("reach");
  new (self) Paging{index, pages, field<int>(group, "page_size"),
                    reach.is_none() ? std::numeric_limits<int>::max() : nb::cast<int>(reach),
                    field<bool>(group, "is_recurrent")};
  require(index >= 0 && pages >= 0 && self->page_size > 0, "a cache group has a negative size");
}

void make_cache(Cache* self, CacheType type, const Paging& paging, int kv_heads, int key_size,
                int value_size, bool values_in_keys) {
  require(kv_heads > 0 && key_size > 0 && 0 <= value_size && value_size <= key_size,
          "a cache needs positive sizes, and values no wider than keys");
  require(type != CacheType::int16 || (key_size > 1 && value_size == key_size && !values_in_keys),
          "an int16 cache needs values of their own, as wide as its keys");
  new (self) Cache{type, paging, kv_heads, key_size, value_size, values_in_keys};
}

void make_positions(Positions* self, nb::handle rotations, nb::handle scales, bool interleaved,
                    int window, int chunk, nb::ndarray<const int, nb::c_contig, nb::device::cpu> axes) {
  const Floats table = nb::cast<Floats>(rotations, /*convert=*/false);
  require(table.ndim() == 3 && table.shape(0) > 0 && table.shape(1) == 2 && window > 0 && chunk > 0,
          "rotations are [positions, 2, pairs], and the window and chunk are positive");
  require(axes.size() == 0 || axes.size() == table.shape(2), "each pair needs an axis");
  const size_t count = nb::len(scales);
  new (self) Positions{table.data(), int(table.shape(0)), int(2 * table.shape(2)),
                       floats_of(scales, count), int(count), interleaved, window, chunk,
                       axes.size() ? axes.data() : nullptr};
}

}  // namespace

void bind_storage(nb::module_& m) {
  nb::enum_<CacheType>(m, "CacheType")
      .value("float32", CacheType::float32)
      .value("float16", CacheType::float16)
      .value("bfloat16", CacheType::bfloat16)
      .value("fp8", CacheType::fp8)
      .value("int16", CacheType::int16);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("float16", Format::float16)
      .value("bfloat16", Format::bfloat16)
      .value("fp8", Format::fp8)
      .value("int8", Format::int8)
      .value("int4", Format::int4)
      .value("nvfp4", Format::nvfp4)
      .value("mxfp4", Format::mxfp4);

  m.attr("RANKS_ABREAST") = Adapter::kAbreast;
  m.def("convert", convert);
  nb::class_<Adapter>(m, "Adapter").def("__init__", make_adapter);
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", make_matrix)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_rw("outgrows_cache", &Matrix::outgrows_cache)
      .def("place", place<Matrix>, nb::keep_alive<1, 2>())
      .def("write_rows", write_rows)
      .def("set_order", set_order, nb::arg().noconvert(), nb::keep_alive<1, 2>())
      .def("set_adapter", set_adapter, nb::arg(), nb::arg().none())
      .def("set_factors",
           [](Matrix& self, nb::handle factors) { self.factors = floats_of(factors, self.stored_rows()); },
           nb::keep_alive<1, 2>())
      .def("set_bias",
           [](Matrix& self, nb::handle bias) { self.bias = floats_of(bias, self.stored_rows()); },
           nb::keep_alive<1, 2>());
  nb::class_<Norm>(m, "Norm").def("__init__", make_norm, nb::arg(), nb::arg().none(), nb::arg(),
                                  nb::arg(), nb::arg(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());
  nb::class_<Paging>(m, "Paging").def("__init__", make_paging);
  nb::class_<RecurrentCache>(m, "RecurrentCache")
      .def(nb::init<Paging, size_t>())
      .def_prop_ro("bytes", &RecurrentCache::bytes)
      .def_prop_ro("page_bytes", &RecurrentCache::page_bytes)
      .def("place", place<RecurrentCache>, nb::keep_alive<1, 2>());
  nb::class_<Cache>(m, "Cache")
      .def("__init__", make_cache)
      .def_prop_ro("bytes", &Cache::bytes)
      .def_prop_ro("page_bytes", &Cache::page_bytes)
      .def("place", place<Cache>, nb::keep_alive<1, 2>());
  nb::class_<Positions>(m, "Positions")
      .def("__init__", make_positions, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 7>());
}

}  // namespace STANCHION_ISA
