#include "squeeze.h"

namespace STANCHION_ISA {
namespace {

// A vector's weights, one to a lane.
using Weights = uint16_t __attribute__((vector_size(sizeof(Words))));

constexpr uint16_t kExponent = 0x7f80, kRange = 15 << 7;

Weights exponents(Words weights) { return Weights(weights) & kExponent; }

Weights find_floors(const uint8_t* plain, int inputs) {
  Weights top = Weights{} + kRange;
  for (size_t k = 0; k < size_t(inputs); k++) {
    const Weights own = exponents(load_as<Words>(plain + k * sizeof(Words)));
    top = own > top ? own : top;
  }
  return top - kRange;
}

bool fits(const Quad& quad, Weights floors) {
  Words is_below{};
  for (const Words weights : quad.inputs) is_below |= Words(exponents(weights) < floors);
  return !fold(is_below, [](auto a, auto b) { return a | b; });
}

}  // namespace

size_t squeeze_panel(const uint8_t* plain, int inputs, uint8_t* out) {
  const Weights floors = find_floors(plain, inputs);
  size_t bytes = squeezed_header_bytes(inputs);
  std::memset(out, 0, bytes);
  store_as(out, floors);
  const auto put = [&](Words words) { store_as(out + bytes, words), bytes += sizeof words; };
  for (size_t index = 0; index < size_t(inputs / Quad::kInputs); index++) {
    Quad quad = load_as<Quad>(plain + index * sizeof(Quad));
    if (!fits(quad, floors)) {
      out[sizeof(Words) + index / 8] |= 1 << index % 8;
      for (const Words weights : quad.inputs) put(weights);
      continue;
    }
    for (Words& weights : quad.inputs) weights -= Words(floors);
    const auto [a, b, c, d] = quad.inputs;
    put(a | (d & kThirds[0]) << 4);
    put(b | (d & kThirds[1]) << 8);
    put(c | (d & kThirds[2]) << 12 | (d & kThirds[2]) >> 20);
  }
  return bytes;
}

void unsqueeze_panel(const uint8_t* squeezed, int inputs, uint8_t* out) {
  SqueezedReader reader(squeezed, inputs);
  for (int k = 0; k < inputs; k += Quad::kInputs) {
    const Quad quad = reader.next();
    STANCHION_UNROLL for (const Words weights : quad.inputs) {
      store_as(out, weights), out += sizeof weights;
    }
  }
}

}  // namespace STANCHION_ISA
