#include "norm.h"

namespace STANCHION_ISA {

void Norm::apply(const float* x, float* out) const {
  const int size = width / groups;
  for (int first = 0, end = size; first < width; first = end, end += size) {
    const auto values = [&](int i, float fill) { return load_first(x + first + i, size - i, fill); };
    const float mean = centred ? sum(size, [&](int i) { return values(i, 0); }) / float(size) : 0;
    const float squares = sum(size, [&](int i) {
      const Vec value = values(i, mean) - mean;
      return value * value;
    });
    const float scale = 1 / std::sqrt(squares / float(size) + epsilon);
    for (int i = first; i < end; i += kLanes) {
      const int count = end - i;
      const Vec value = (load_first(x + i, count) - mean) * scale * load_first(weight + i, count);
      store_first(out + i, bias ? value + load_first(bias + i, count) : value, count);
    }
  }
}

}  // namespace STANCHION_ISA
