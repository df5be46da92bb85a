// The scan in its chunked form, with a page as the chunk. With S the state in a page's header, and
// w(i, j) the product of the decays of its rows j + 1 to i, the state after row i is
//
//   w(i, -1) S + the sum over j <= i of w(i, j) k_j u_j'
//
// It is only formed after a page's last row, to head the next. What a row needs is its product
// with the row's query and key: small matmuls, whose every output is one chain in a fixed order.
#include "recurrent.h"
#include "scratch.h"

namespace STANCHION_ISA {
namespace {

constexpr int kPageSize = Scan::kPageSize;
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8;

// out = a b + scale * base, for dense matrices. `out` may be `base`, and `base` may be null.
struct Matmul {
  const float *a, *b;
  int depth, columns;
  float* out;
  const float* base = nullptr;
  float scale = 0;

  void run(int rows) const {
    for (int row = 0; row < rows; row += kTileRows) {
      for (int column = 0; column < columns; column += kTileVectors * kLanes) {
        with_count<kTileRows>(rows - row, [&](auto height) { tile<height()>(row, column); });
      }
    }
  }

  // Lanes past the last column read on into the next row, and are dropped.
  template <int Rows>
  STANCHION_KERNEL void tile(size_t row, int column) const {
    const size_t width = columns, size = depth;
    size_t starts[kTileVectors];
    STANCHION_UNROLL for (int v = 0; v < kTileVectors; v++) starts[v] = std::min(column + v * kLanes, columns - 1);
    Vec totals[Rows][kTileVectors] = {};
    const float *left = a + row * size, *right = b;
    for (const float* end = left + size; left < end; left++, right += width) {
      Vec values[kTileVectors];
      STANCHION_UNROLL for (int v = 0; v < kTileVectors; v++) values[v] = load(right + starts[v]);
      STANCHION_UNROLL for (int r = 0; r < Rows; r++) {
        const Vec factor = splat(left[r * size]);
        STANCHION_UNROLL for (int v = 0; v < kTileVectors; v++) totals[r][v] = fma(factor, values[v], totals[r][v]);
      }
    }
    STANCHION_UNROLL for (int r = 0; r < Rows; r++) {
      STANCHION_UNROLL for (int v = 0; v < kTileVectors; v++) {
        const size_t at = (row + r) * width + starts[v];
        const Vec total = base ? fma(splat(scale), load(base + at), totals[r][v]) : totals[r][v];
        store_first(out + at, total, columns - column - v * kLanes);
      }
    }
  }
};

// The weights w(i, j) of a page's rows and of its header, as i advances.
struct Fading {
  float rows[kPageSize] = {}, header = 1;

  void advance(int row, float decay) {
    // What has faded away becomes zero, since some processors are slow on subnormal numbers.
    const auto fade = [&](float weight) { return weight * decay < 1e-30f ? 0 : weight * decay; };
    for (float& weight : rows) weight = fade(weight);
    header = fade(header), rows[row] = 1;
  }
};

// The matmuls go down columns, which the processor would not see coming. Several streams are
// read faster than one.
void fetch(const float* values, size_t count) {
  constexpr size_t kStreams = 4, kLineFloats = 16;
  for (size_t i = 0; i < count / kStreams; i += kLineFloats) {
    for (size_t stream = 0; stream < kStreams; stream++) prefetch(values + stream * (count / kStreams) + i);
  }
}

// One key head's pass over one span.
class Walk {
 public:
  Walk(const Scan& op, const Span& span, int key_head)
      : op_(op), span_(span), table_(op.cache.paging.table(span)), key_head_(key_head),
        key_size_(op.key_size), size_(op.value_size), probes_per_row_(op.is_delta ? 2 : 1) {
    thread_local Scratch scratch;
    const size_t most = 2 * kPageSize;
    probes_ = scratch.floats(most * (key_size_ + kPageSize + size_) + op.block_floats() + kLanes);
    overlaps_ = probes_ + most * key_size_;
    readings_ = overlaps_ + most * kPageSize;
    spare_block_ = readings_ + most * size_;
  }

  void run() {
    const float* previous = span_.start ? block((span_.start - 1) / kPageSize) : nullptr;
    if (previous) fetch(previous, op_.block_floats());
    for (int position = span_.start; position < span_.end();) {
      const int slot = position % kPageSize, row = span_.row(position);
      const int rows = std::min(kPageSize - slot, span_.end() - position);
      float* current = block(position / kPageSize);
      for (int head = 0; slot == 0 && head < op_.group(); head++) fold(previous, current, head);
      read_probes(row, rows, current + slot);
      Matmul{probes_, current, key_size_, kPageSize, overlaps_}.run(rows * probes_per_row_);
      for (int head = 0; head < op_.group(); head++) scan_rows(current, head, row, slot, rows);
      previous = current, position += rows;
    }
  }

 private:
  template <class T>
  struct Head {
    T *state, *updates, *decays;
  };

  template <class T>
  Head<T> head_in(T* block, int head) const {
    T* state = block + key_size_ * kPageSize + head * op_.head_floats();
    return {state, state + key_size_ * size_, state + (key_size_ + kPageSize) * size_};
  }

  // Pages that are not kept all share one block, in which the state is folded in place.
  float* block(int index) const {
    if (table_[index] == kNoPage) return spare_block_;
    return op_.cache.page(table_[index]) + key_head_ * op_.block_floats();
  }

  void fold(const float* previous, float* current, int head) const {
    float* state = head_in(current, head).state;
    if (!previous) return void(std::fill_n(state, key_size_ * size_, 0.0f));
    const auto before = head_in(previous, head);
    Fading fading;
    for (int slot = 0; slot < kPageSize; slot++) fading.advance(slot, before.decays[slot]);
    float* faded_keys = probes_;
    for (int i = 0; i < key_size_ * kPageSize; i += kLanes) {
      store(faded_keys + i, load(previous + i) * load(fading.rows + i % kPageSize));
    }
    Matmul{faded_keys, before.updates, kPageSize, size_, state, before.state, fading.header}.run(key_size_);
  }

  // A row probes the state with its query and, under the delta rule, with its key.
  void read_probes(int first_row, int rows, float* stored_keys) const {
    for (int row = 0; row < rows; row++) {
      const float* query = op_.qkv + (first_row + row) * op_.qkv_width() + key_head_ * key_size_;
      const float* key = query + op_.key_heads * key_size_;
      float* probe = probes_ + row * probes_per_row_ * key_size_;
      if (op_.is_delta) {
        normalise(query, 1 / std::sqrt(float(key_size_)), probe);
        normalise(key, 1, probe + key_size_);
        key = probe + key_size_;
      } else {
        std::copy_n(query, key_size_, probe);
      }
      for (int i = 0; i < key_size_; i++) stored_keys[i * kPageSize + row] = key[i];
    }
  }

  void normalise(const float* x, float length, float* out) const {
    const auto values = [&](int i) { return load_first(x + i, key_size_ - i); };
    const float squares = sum(key_size_, [&](int i) { return values(i) * values(i); });
    const float scale = length / std::sqrt(squares + 1e-6f);
    for (int i = 0; i < key_size_; i += kLanes) store_first(out + i, values(i) * scale, key_size_ - i);
  }

  void scan_rows(float* block, int own_head, int first_row, int first_slot, int rows) const {
    const auto [state, updates, decays] = head_in(block, own_head);
    const int head = key_head_ * op_.group() + own_head;
    const float rate = exp(min(splat(88.0f), splat(op_.log_rate[head])))[0];
    Matmul{probes_, state, key_size_, size_, readings_}.run(rows * probes_per_row_);
    Fading fading;
    for (int slot = 0; slot < first_slot; slot++) fading.advance(slot, decays[slot]);
    for (int i = 0; i < rows; i++) {
      const size_t row = first_row + i;
      const int slot = first_slot + i, query = i * probes_per_row_;
      const float* gates = op_.gates + row * op_.gate_width() + head;
      const float* value = op_.qkv + row * op_.qkv_width() + 2 * op_.key_heads * key_size_ + head * size_;
      const float step = softplus(gates[0] + op_.step_bias[head]);
      fading.advance(slot, decays[slot] = exp(splat(-rate * step))[0]);

      const float strength = op_.is_delta ? sigmoid(splat(gates[op_.heads]))[0] : step;
      const float* recalled = op_.is_delta ? read(query + 1, fading, updates, slot) : nullptr;
      for (int j = 0; j < size_; j += kLanes) {
        const Vec target = load_first(value + j, size_ - j);
        const Vec news = recalled ? target - load(recalled + j) : target;
        store_first(updates + slot * size_ + j, strength * news, size_ - j);
      }

      const float* result = read(query, fading, updates, slot + 1);
      float* out = op_.out + (row * op_.heads + head) * size_;
      for (int j = 0; j < size_; j += kLanes) {
        Vec total = load(result + j);
        if (op_.skip) total = fma(splat(op_.skip[head]), load_first(value + j, size_ - j), total);
        store_first(out + j, total, size_ - j);
      }
    }
  }

  // Completes a probe's reading of the header with the page's first `rows` rows. Later rows may
  // hold anything, and are never loaded.
  const float* read(int probe, const Fading& fading, const float* updates, int rows) const {
    float weights[kPageSize], *reading = readings_ + probe * size_;
    for (int j = 0; j < rows; j++) weights[j] = fading.rows[j] * overlaps_[probe * kPageSize + j];
    Matmul{weights, updates, rows, size_, reading, reading, fading.header}.run(1);
    return reading;
  }

  const Scan& op_;
  const Span& span_;
  const PageTable table_;
  const int key_head_, key_size_, size_, probes_per_row_;
  // For the rows in hand: the probes, and their products with the page's keys and with a state.
  float *probes_, *overlaps_, *readings_;
  float* spare_block_;
};

}  // namespace

void Scan::run(Pool& pool, const Batch& batch) const {
  const int spans = int(batch.spans.size());
  // Head by head, so that each thread's share has a part of every long span.
  pool.run(key_heads * spans, [&](int task) { Walk(*this, batch.spans[task % spans], task / spans).run(); });
}

}  // namespace STANCHION_ISA
