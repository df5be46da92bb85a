// The Python face of the kernels. Python owns all memory; each array is checked here, once,
// and kept alive by whatever points into it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "program.h"

namespace STANCHION_ISA {

namespace nb = nanobind;

using Floats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

inline float* floats_of(nb::handle array, size_t count) {
  const Floats view = nb::cast<Floats>(array, /*convert=*/false);
  require(view.size() >= count, "an array is too small");
  return view.data();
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

void bind_storage(nb::module_& m);
void bind_program(nb::module_& m);

}  // namespace STANCHION_ISA
