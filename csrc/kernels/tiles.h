// The inner loops of the matmul: some rows of inputs times one panel of weights, or a few.
//
// Each kind rearranges a tile's inputs once, with `pack`, and then multiplies it by every panel.
// An output is one chain in input order, so neither the tile's height nor a pause between slabs can
// change it.
#pragma once

#include <array>

#include "matrix.h"
#include "streams.h"

namespace STANCHION_ISA {

// Of packed inputs, which may have left the second-level cache.
constexpr size_t kInputsAheadBytes = 3072;
// Of integer weights, on their way from the second-level cache to the first.
constexpr size_t kWeightsAheadBytes = 1024;
// Of groups' headers, which are a stream of their own.
constexpr size_t kHeadersAheadBytes = 1024;

// Some consecutive inputs. Their products go on from the sums of those before.
struct Slab {
  int begin, end;
};

// A slab of one panel, or of a bundle's. Its streams are the panel's planes, or the bundle's panels.
// Meanwhile each is fetched from `ahead` bytes past its start, by `stride` more bytes for each 32 inputs.
struct Panels {
  Slab slab;
  const uint8_t* header;  // of the slab's first group
  const uint8_t* start;   // of the first stream
  size_t apart;           // from one stream to the next
  ptrdiff_t ahead;
  size_t stride;
  bool has_page_streams = false;  // see streams.h
  bool skips_cache = false;       // the last level, which then keeps what the step uses again
  uint8_t* copy = nullptr;        // see Copy

  // The next `bytes` of each stream, which are at most `Most`. A tile may call this in parts, between its arithmetic.
  // Only requests that skip the cache are spread over them, as a burst of those costs bandwidth. Others go in the first.
  template <int Streams, size_t Most, int Parts = 1>
  STANCHION_INLINE void fetch(size_t bytes, int part = 0) {
    if (kLanes == 16 && skips_cache) fetch_in_order<Streams, Most / Parts, kNoLevel>((bytes + Parts - 1) / Parts);
    else if (part > 0) return;
    else if (Streams == 1 && has_page_streams) prefetch_side_by_side(start + std::exchange(ahead, ahead + bytes), bytes);
    else fetch_in_order<Streams, Most>(bytes);
  }

  template <int Streams, size_t Most, int Level = 2>
  STANCHION_INLINE void fetch_in_order(size_t bytes) {
    const uint8_t* first = start + std::exchange(ahead, ahead + bytes);
    asm("" : "+r"(first));  // or GCC keeps a pointer for each line, and spills them
    STANCHION_UNROLL for (size_t line = 0; line < Most; line += 64) {
      if (line > 0 && line >= bytes) return;
      STANCHION_UNROLL for (int stream = 0; stream < Streams; stream++) prefetch<Level>(first + stream * apart + line);
    }
  }

  STANCHION_INLINE void append_to_copy(const Sides& pair) {
    for (const Words side : pair) store_as(copy, side), copy += sizeof side;
  }

  template <Format F, int Planes>
  STANCHION_INLINE Group<F, Planes> group(size_t offset = 0) const { return {header, start + offset, apart}; }

  template <Format F>
  STANCHION_INLINE void next_group() {
    prefetch(header + kHeadersAheadBytes, header_bytes(F));
    header += header_bytes(F);
  }
};

// Totals that grow once a block must stay in memory, or the inner loop has too few registers.
STANCHION_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

template <int Rows>
STANCHION_INLINE void start_sums(Slab slab, Vec (*out)[2]) {
  if (slab.begin) return;
  STANCHION_UNROLL for (int i = 0; i < Rows; i++) out[i][0] = out[i][1] = Vec{};
}

// Float inputs, in blocks of 16 a row so that one pointer reaches all the tile's rows.
template <Format F>
struct FloatTile {
  // Two totals a row, and four registers left for weights and inputs.
  static constexpr int kRows = kRegisters == 32 ? 12 : 6;
  static constexpr int kBlock = 16;

  // Panels to read at once, if a product has only so many rows. Unlike planes, that also gives
  // enough independent sums to hide an FMA's latency.
  static constexpr int abreast(int rows) { return kWantsStreams && is_float(F) && rows <= 2 ? 4 / rows : 1; }

  static size_t floats_per_row(int inputs) { return round_up(inputs, kBlock); }

  static void pack(const float* x, const Matrix& matrix, int row, int height, float* tile) {
    const int inputs = matrix.inputs;
    for (int k = 0; k < round_up(inputs, kBlock); k += kLanes) {
      float* to = tile + (k / kBlock * height + row) * kBlock + k % kBlock;
      store(to, load_first(x + k, inputs - k));
    }
  }

  // `out` takes the first panel's rows, then the next one's.
  template <int Rows, int Count = 1>
  static STANCHION_KERNEL void multiply(const float* x, const Matrix& matrix, const Panels& given, Vec (*out)[2]) {
    Panels panels = given;
    const Slab slab = panels.slab;
    Vec left[Count * Rows] = {}, right[Count * Rows] = {};
    if (slab.begin) {
      STANCHION_UNROLL for (int i = 0; i < Count * Rows; i++) left[i] = out[i][0], right[i] = out[i][1];
    }
    x += slab.begin * Rows;
    const size_t step = (panels.stride + 31) / 32;
    for (int base = slab.begin; base < slab.end; base += matrix.group, panels.next_group<F>()) {
      const size_t offset = size_t(base - slab.begin) * input_bytes(F);
      const auto groups = [&]<int... Panel>(std::integer_sequence<int, Panel...>) {
        return std::array{panels.group<F, 1>(offset + Panel * panels.apart)...};
      }(std::make_integer_sequence<int, Count>{});
      const size_t size = std::min(matrix.group, slab.end - base);
      for (size_t block = 0; block < size; block += kBlock, x += (Rows - 1) * kBlock) {
        const size_t end = std::min(block + kBlock, size);
        prefetch(x + kInputsAheadBytes / sizeof *x, Rows * kBlock);
        _Pragma("GCC unroll 1") for (size_t k = block; k < end; k++, x++) {
          panels.fetch<Count, input_bytes(F)>(step);
          STANCHION_UNROLL for (int p = 0; p < Count; p++) {
            const Vec left_weights = groups[p].decode(k, 0), right_weights = groups[p].decode(k, 1);
            STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
              const Vec input = splat(x[row * kBlock]);
              left[p * Rows + row] = fma(input, left_weights, left[p * Rows + row]);
              right[p * Rows + row] = fma(input, right_weights, right[p * Rows + row]);
            }
          }
        }
      }
    }
    STANCHION_UNROLL for (int i = 0; i < Count * Rows; i++) out[i][0] = left[i], out[i][1] = right[i];
  }
};

// In a band of several tiles, the first makes an expanded copy of a squeezed panel, and the rest read that.
enum class Copy { none, makes, reads };

// Inputs rounded to 16 bits. A block has each row's levels, and the scales follow the last block.
// The finished sums still lack their panel's scales.
template <OctetLayout Stored, Copy Use = Copy::none>
struct Int16Tile {
  static constexpr int kRows = FloatTile<Format::float32>::kRows;
  static constexpr int kWords = kInt16Block / 2;
  static constexpr OctetLayout kRead = Use == Copy::reads ? kExpanded : Stored;

  static constexpr int abreast(int) { return 1; }

  static size_t floats_per_row(int inputs) {
    const int blocks = ceil_div(inputs, kInt16Block);
    return blocks * kWords + round_up(blocks, kLogicalLanes);
  }

  static void pack(const float* x, const Matrix& matrix, int row, int height, float* tile) {
    const int inputs = matrix.inputs;
    float* scales = tile + ceil_div(inputs, kInt16Block) * height * kWords;
    for (int base = 0, at = row; base < inputs; base += kInt16Block, at += height) {
      scales[at] = round_activations(x + base, std::min(kInt16Block, inputs - base), tile + at * kWords);
    }
  }

  template <int Rows>
  static STANCHION_KERNEL void multiply(const float* x, const Matrix& matrix, const Panels& given, Vec (*out)[2]) {
    Panels panels = given;
    const int skipped = panels.slab.begin / kInt16Block * Rows;
    const float* scales = x + ceil_div(matrix.inputs, kInt16Block) * Rows * kWords + skipped;
    x += skipped * kWords;
    const size_t step = (panels.stride + 3) / 4;
    const uint8_t* octet = Use == Copy::reads ? panels.copy : panels.start;
    // Unsqueezing takes long, so a short tile starts it a pair early. At the matrix's end that reads
    // one piece past each of the first two planes, where the next one begins.
    constexpr bool kReadsAhead = kRead.is_squeezed && kRead.planes > 1 && Rows < kRows;
    const auto read = [&](int pair) { return read_pair<kRead>(octet + pair / 4 * kRead.bytes(), panels.apart, pair % 4); };
    start_sums<Rows>(panels.slab, out);
    for (int rest = panels.slab.end - panels.slab.begin; rest > 0; rest -= kInt16Block, x += Rows * kWords, scales += Rows) {
      Ints left[Rows] = {}, right[Rows] = {};
      Sides next = read(0);
      const float *words = x, *end = x + ceil_div(std::min(rest, kInt16Block), 2), *later = x + Rows * kWords;
      _Pragma("GCC unroll 1") for (; words < end; words += kOctet / 2, later += Rows * kOctet / 2) {
        STANCHION_UNROLL for (int line = 0; line < Rows / 4; line++) prefetch<1>(later + 16 * line);
        STANCHION_UNROLL for (int pair = 0; pair < kOctet / 2; pair++) {
          if (pair % 2 == 0) panels.fetch<Stored.planes, Stored.bytes(), 2>(step, pair / 2);
          const Sides weights = kReadsAhead ? std::exchange(next, read(pair + 1)) : read(pair);
          if (kReadsAhead) compute_now(next[0]), compute_now(next[1]);
          if (Use == Copy::makes) panels.append_to_copy(weights);
          STANCHION_UNROLL for (int row = 0; row < Rows; row++) {
            const Words input = splat_word(words + row * kWords + pair);
            left[row] = dot_pairs(input, weights[0], left[row]);
            right[row] = dot_pairs(input, weights[1], right[row]);
          }
        }
        octet += kRead.bytes();
      }
      forget_memory();
      add_block<Rows>(left, right, scales, out);
    }
  }

  template <int Rows>
  static STANCHION_INLINE void add_block(const Ints* left, const Ints* right, const float* scales, Vec (*out)[2]) {
    STANCHION_UNROLL for (int i = 0; i < Rows; i++) {
      const Ints own = Stored.is_squeezed ? Ints(Words(right[i]) - Words(left[i])) : right[i];  // the sum of both may have wrapped
      out[i][0] = fma(to_float(left[i]), splat(scales[i]), out[i][0]);
      out[i][1] = fma(to_float(own), splat(scales[i]), out[i][1]);
    }
  }
};

// Inputs rounded to 8 bits, with a scale for each block. A block's products are summed exactly, and
// the weights' zero and scale come in once for each group.
template <Format F>
struct IntegerTile {
  static constexpr int kRows = kLanes == 16 ? 8 : kRegisters == 32 ? 6 : 4;
  static constexpr int kBlock = block_of(F), kPlanes = planes_of(F);
  static constexpr size_t kBlockBytes = kBlock * input_bytes(F) / kPlanes;  // in each plane

  static constexpr int abreast(int) { return 1; }

  struct __attribute__((may_alias)) Block {
    int8_t levels[kBlock];
    float scale;
    int32_t sum;
    float minus_group_sum;  // in the first block of a group: of its rounded inputs
  };

  static size_t floats_per_row(int inputs) {
    return ceil_div(inputs, kBlock) * sizeof(Block) / sizeof(float);
  }

  static void pack(const float* x, const Matrix& matrix, int row, int height, float* tile) {
    const int inputs = matrix.inputs;
    Block* blocks = reinterpret_cast<Block*>(tile) + row;
    // All the peaks come first, since each is a long wait for one number. `scale` holds them meanwhile.
    for (int k = 0, at = 0; k < inputs; k += kBlock, at += height) blocks[at].scale = peak_of(x + k, inputs - k);
    for (int base = 0; base < inputs; base += matrix.group) {
      Block& first = *blocks;
      float minus_sum = 0;
      for (int k = base; k < std::min(inputs, base + matrix.group); k += kBlock, blocks += height) {
        round_block(x + k, inputs - k, blocks->scale, *blocks);
        minus_sum -= blocks->scale * float(blocks->sum);
      }
      first.minus_group_sum = minus_sum;
    }
  }

  // What is rounded to 127: the largest value or, for Dot<8>, the largest sum of a pair if that is more.
  static STANCHION_INLINE float peak_of(const float* x, int count) {
    Magnitudes largest;
    STANCHION_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Vec own = load_first(x + i, count - i);
      largest.add(own);
      if (bits_of(F) == 8) largest.add(own + shuffle(own, own, [](int lane) { return lane ^ 1; }));
    }
    return largest.peak();
  }

  static STANCHION_INLINE void round_block(const float* x, int count, float peak, Block& block) {
    const float inverse = peak > kTiny ? 127 / peak : 0;
    Ints total{};
    STANCHION_UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      const Ints levels = Ints(levels_of(load_first(x + i, count - i), inverse) << 24) >> 24;
      store_as(block.levels + i, narrow(Words(levels)));
      total += levels;
    }
    block.scale = peak / 127;
    block.sum = fold(total, [](auto a, auto b) { return a + b; });
  }

  template <int Rows>
  static STANCHION_KERNEL void multiply(const float* tile, const Matrix& matrix, const Panels& given, Vec (*out)[2]) {
    Panels panels = given;
    const Block* x = reinterpret_cast<const Block*>(tile) + panels.slab.begin / kBlock * Rows;
    const size_t step = panels.stride * kBlock / 32;
    const int end = panels.slab.end, width = matrix.group;
    size_t offset = 0;
    start_sums<Rows>(panels.slab, out);
    for (int base = panels.slab.begin; base < end; base += width, panels.next_group<F>()) {
      Vec sums[Rows][2];
      STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
        sums[i / 2][i % 2] = to_float(panels.group<F, kPlanes>().zeros[i % 2]) * x[i / 2].minus_group_sum;
      }
      if (Rows > 3) forget_memory();
      for (int left = std::min(width, end - base); left > 0; left -= kBlock, x += Rows, offset += kBlockBytes) {
        add_block<Rows>(x, panels.group<F, kPlanes>(offset), sums, panels, step);
        STANCHION_UNROLL for (size_t line = 0; Rows > 3 && line < Rows * sizeof(Block); line += 64) {
          prefetch<1>(reinterpret_cast<const uint8_t*>(x + 4 * Rows) + line);
        }
      }
      if (Rows > 3) forget_memory();
      const Group<F, kPlanes> group = panels.group<F, kPlanes>();
      STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
        out[i / 2][i % 2] = fma(sums[i / 2][i % 2], group.scales[i % 2], out[i / 2][i % 2]);
      }
    }
  }

  template <int Rows>
  static STANCHION_INLINE void add_block(const Block* x, const Group<F, kPlanes>& group, Vec (*sums)[2], Panels& panels, size_t step) {
    using Sum = Dot<bits_of(F)>;
    constexpr int kPerFetch = bits_of(F) == 8 ? 4 : 16;  // inputs; with fewer, the 4-bit tiles run out of registers
    Ints dots[2 * Rows] = {};
    STANCHION_UNROLL for (int k = 0; k < kBlock; k += 4) {
      if (k % kPerFetch == 0) panels.fetch<kPlanes, kBlockBytes, kBlock / kPerFetch>(step, k / kPerFetch);
      const Words weights[2] = {group.quad(k, 0), group.quad(k, 1)};
      if (kLanes == 16 && Rows > 3 && k * bits_of(F) % 32 == 0) {
        prefetch<1>(group.weights + k * input_bytes(F) + kWeightsAheadBytes, 2 * sizeof(Words));
      }
      STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
        dots[i] = Sum::add(dots[i], weights[i % 2], load_as<int32_t>(x[i / 2].levels + k));
      }
    }
    STANCHION_UNROLL for (int i = 0; i < 2 * Rows; i++) {
      const Block& block = x[i / 2];
      sums[i / 2][i % 2] = fma(to_float(Sum::finish(dots[i], block.sum)), splat(block.scale), sums[i / 2][i % 2]);
    }
  }
};

}  // namespace STANCHION_ISA
