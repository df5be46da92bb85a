#include "recurrent.h"

namespace STANCHION_ISA {

void Convolve::run(Pool& pool, const Batch& batch) const {
  const int page_size = cache.paging.page_size;
  pool.run(batch.rows, [&](int row) {
    const Span& span = batch.span_of(row);
    const PageTable table = cache.paging.table(span);
    const int position = span.position(row), count = std::min(kernel, position + 1);
    const auto stored = [&](int at) { return cache.page(table[at / page_size]) + at % page_size * channels; };
    if (table[position / page_size] != kNoPage) {
      std::copy_n(x + size_t(row) * channels, channels, stored(position));
    }
    thread_local std::vector<const float*> own_inputs;
    own_inputs.clear();
    for (int at = position + 1 - count; at <= position; at++) {
      own_inputs.push_back(at < span.start ? stored(at) : x + size_t(span.row(at)) * channels);
    }
    const float* const* inputs = own_inputs.data();
    const float* first_tap = taps + (kernel - count) * channels;
    for (int i = 0; i < channels; i += kLanes) {
      const int left = channels - i;
      Vec total = bias ? load_first(bias + i, left) : Vec{};
      for (int tap = 0; tap < count; tap++) {
        total = fma(load_first(first_tap + tap * channels + i, left), load_first(inputs[tap] + i, left), total);
      }
      store_first(out + size_t(row) * channels + i, activation(total), left);
    }
  });
}

}  // namespace STANCHION_ISA
