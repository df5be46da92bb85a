#include "adapter.h"

namespace STANCHION_ISA {
namespace {

constexpr int kAbreast = Adapter::kAbreast;
constexpr size_t kAheadBytes = 4096;

// For kAbreast ranks.
template <int Rows, class T>
void shrink_ranks(const float* const* rows, int inputs, const T* weights, float* shrunk, size_t stride) {
  Totals totals[Rows][kAbreast];
  for (int base = 0; base < inputs; base += kLogicalLanes, weights += kAbreast * kLogicalLanes) {
    prefetch(weights + kAheadBytes / sizeof(T), kAbreast * kLogicalLanes);
    STANCHION_UNROLL for (int part = 0; part < Totals::kParts; part++) {
      const int k = base + part * kLanes;
      Vec values[Rows];
      STANCHION_UNROLL for (int row = 0; row < Rows; row++) values[row] = load_first(rows[row] + k, inputs - k);
      STANCHION_UNROLL for (int i = 0; i < kAbreast; i++) {
        const Vec weight = load(weights + i * kLogicalLanes + part * kLanes);
        STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
          totals[row][i].parts[part] = fma(values[row], weight, totals[row][i].parts[part]);
        }
      }
    }
  }
  STANCHION_UNROLL for (int i = 0; i < Rows * kAbreast; i++) {
    shrunk[i / kAbreast * stride + i % kAbreast] = totals[i / kAbreast][i % kAbreast].sum();
  }
}

}  // namespace

void Adapter::shrink(std::span<const float* const> rows, int inputs, int first, int end, float* shrunk,
                     size_t stride) const {
  const size_t width = round_up(inputs, kLogicalLanes);
  with_type(type, [&]<class T>(T) {
    with_count<kShrinkRows>(int(rows.size()), [&](auto count) {
      for (int rank = first; rank < end; rank += kAbreast) {
        shrink_ranks<count()>(rows.data(), inputs, static_cast<const T*>(a) + rank * width, shrunk + rank, stride);
      }
    });
  });
}

}  // namespace STANCHION_ISA
