#include "matrix.h"

namespace STANCHION_ISA {

void Matrix::write_rows(Pool& pool, int first, int count, const void* rows) const {
  constexpr int kBlock = 128;  // inputs whose part of a panel stays in the first-level cache
  with_type(type, [&]<class T>(T) {
    pool.run(ceil_div(count, kPanelWidth), [&](int task) {
      const int end_row = std::min(count, (task + 1) * kPanelWidth);
      for (int block = 0; block < inputs; block += kBlock) {
        const size_t end = std::min(inputs, block + kBlock);
        for (int row = task * kPanelWidth; row < end_row; row++) {
          const T* from = static_cast<const T*>(rows) + size_t(row) * inputs;
          T* to = static_cast<T*>(data) + locate<T>(first + row);
          for (size_t k = block; k < end; k++) to[k * kPanelWidth] = from[k];
        }
      }
    });
  });
}

void Matrix::read_row(int row, float* out) const {
  with_type(type, [&]<class T>(T) {
    const T* from = static_cast<const T*>(data) + locate<T>(row);
    for (int k = 0; k < inputs; k += kLanes) {
      T lanes[kLanes] = {};
      const int count = std::min(kLanes, inputs - k);
      for (int i = 0; i < count; i++) lanes[i] = from[size_t(k + i) * kPanelWidth];
      store_first(out + k, load(lanes), count);
    }
  });
}

}  // namespace STANCHION_ISA
