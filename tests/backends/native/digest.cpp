// Runs every kernel on random odd shapes and prints a hash of each result. It needs no Python,
// so it can run under an emulator, and its buffers are exact, so a sanitiser sees any overrun.
#include <cstdio>
#include <numeric>
#include <random>

#include "program.h"
#include "sample.h"

using namespace STANCHION_ISA;

namespace {

std::mt19937 generator;  // its numbers are the same everywhere, unlike a distribution's

int between(int low, int high) { return low + int(generator() % unsigned(high - low + 1)); }

std::vector<float> floats(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = float(between(-2000, 2000)) / 1024;
  return values;
}

void report(const char* name, const std::vector<float>& values) {
  uint64_t hash = 0;
  for (const float value : values) {
    require(std::isfinite(value), "a result is not finite");
    hash = (hash ^ std::bit_cast<uint32_t>(value)) * 0x100000001b3;
  }
  std::printf("%s %016llx\n", name, static_cast<unsigned long long>(hash));
}

Activation any_activation() { return {Activation::Kind(between(0, 7)), 1.5f}; }

// The last `rows` of a sequence, on pages in reverse order.
Batch last_rows(const Paging& paging, int length, int rows) {
  std::vector<int> pages(paging.pages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  pages.erase(pages.begin(), pages.begin() + std::max(0, length - rows - paging.reach) / paging.page_size);
  return {rows, {{length - rows, 0, rows, {pages}}}, std::vector<int>(rows)};
}

// Memory for a cache, full of NaN.
template <class Stored>
std::vector<uint8_t> place(Stored& cache) {
  std::vector<uint8_t> storage(cache.bytes(), 0xff);
  cache.data = storage.data();
  return storage;
}

struct RandomMatrix {
  Matrix matrix;
  std::vector<uint8_t> storage;

  RandomMatrix(Pool& pool, Format format, int outputs, int inputs, bool gated)
      : matrix{format, outputs, inputs, gated, is_float(format) ? inputs : block_of(format) * between(1, 4),
               bool(between(0, 1))},
        storage(matrix.bytes()) {
    matrix.data = storage.data();
    const size_t rows = matrix.stored_rows(), width = ceil_div(bits_of(format), 8);
    std::vector<uint8_t> values(rows * inputs * width), zeros(rows * matrix.groups());
    for (size_t i = 0; i < values.size(); i++) {
      const bool holds_exponent = !is_integer(format) && i % width == width - 1;
      values[i] = uint8_t(holds_exponent ? (between(0, 255) & 0x83) | 0x38 : between(0, 255));
    }
    for (uint8_t& zero : zeros) zero = uint8_t(between(0, format == Format::int4 ? 16 : 255));
    const auto float_scales = floats(zeros.size());
    std::vector<uint8_t> byte_scales(zeros.size());
    for (uint8_t& scale : byte_scales) scale = uint8_t(between(1, 126));
    const void* scales = is_fp4(format) ? byte_scales.data() : static_cast<const void*>(float_scales.data());
    matrix.write_rows(pool, 0, {int(rows), values.data(), static_cast<const uint8_t*>(scales), zeros.data()});
  }
};

struct RandomAdapter {
  Adapter adapter;
  std::vector<float> a, b[2];

  explicit RandomAdapter(const Matrix& matrix) {
    const int ranks = Adapter::kAbreast * between(1, 5), vectors = ceil_div(matrix.outputs, kLanes);
    a = floats(ranks * round_up(matrix.inputs, kLogicalLanes));
    adapter = {CacheType::float32, ranks, a.data()};
    for (int half = 0; half <= matrix.gated; half++) {
      const auto values = floats(matrix.outputs * ranks);
      b[half].resize(vectors * ranks * kLanes);
      for (int i = 0; i < matrix.outputs * ranks; i++) {
        const int output = i / ranks, rank = i % ranks;
        b[half][(output / kLanes * ranks + rank) * kLanes + output % kLanes] = values[i];
      }
      adapter.pieces.push_back({half, 0, vectors, 0, ranks, b[half].data()});
    }
  }
};

// A tall one has enough rows for every build to expand its squeezed panels.
void check_linear(Pool& pool, Format format, bool is_tall) {
  const int rows = is_tall ? between(37, 50) : between(1, between(1, 30));
  const bool has_slabs = rows > 12 && between(0, 1);
  const int outputs = between(1, rows < 4 ? 3000 : has_slabs ? 500 : 70), inputs = between(1, 600) + has_slabs * 4096;
  RandomMatrix weights(pool, format, outputs, inputs, between(0, 1));
  const auto bias = floats(weights.matrix.stored_rows()), residual = floats(rows * outputs);
  const auto scale = floats(inputs), shift = floats(inputs);
  auto x = floats(rows * inputs), out = floats(rows * outputs);
  std::vector<int32_t> order(inputs);
  std::iota(order.rbegin(), order.rend(), 0);
  weights.matrix.bias = weights.matrix.factors = bias.data();
  weights.matrix.order = order.data();
  const RandomAdapter first(weights.matrix), second(weights.matrix);
  *weights.matrix.adapters = {first.adapter, second.adapter};
  Program program(pool, rows);
  program.embed(weights.matrix, 0, outputs, {}, x.data());
  program.norm(x.data(), 1, {inputs, 1e-5f, scale.data(), shift.data(), bool(between(0, 1)), 2 - inputs % 2},
               x.data());
  program.combine({{x.data(), size_t(inputs)}, inputs}, {{scale.data(), 0}, inputs}, true, any_activation(),
                  x.data());
  // Outliers, which Winograd's products take apart.
  std::vector<float> spikes(inputs, 1);
  for (int k = between(0, 100); rows > 12 && k < inputs; k += between(1, 200)) spikes[k] = 100;
  program.combine({{x.data(), size_t(inputs)}, inputs}, {{spikes.data(), 0}, inputs}, true, {}, x.data());
  program.linear(x.data(), weights.matrix, any_activation(), residual.data(), out.data());
  Batch batch{rows, {}, std::vector<int>(rows)};
  for (int& token : batch.tokens) token = between(0, outputs - 1);
  batch.slots.resize(rows * between(0, 1));
  for (int& slot : batch.slots) slot = between(-1, 1);
  program.run(batch);
  report("linear", out);
}

void check_experts(Pool& pool, Format format) {
  const int rows = between(1, 20), width = between(1, 50), size = between(2, 9), chosen = 3;
  const auto logits = floats(rows * 3 * size), bias = floats(3 * size), x = floats(rows * width);
  auto routes = floats(rows * 2 * chosen), each = floats(rows * chosen * width), out = x;
  std::vector<RandomMatrix> owners;
  std::vector<Matrix> experts;
  for (int i = 0; i < 3 * size; i++) {
    experts.push_back(owners.emplace_back(pool, format, width, width, false).matrix);
  }
  Program program(pool, rows);
  const Router router{3 * size, chosen, bool(between(0, 1)), bias.data(), 3, 2, 2, true, 2.5f, bias.data()};
  program.route(logits.data(), router, routes.data());
  program.expert_linear({experts, any_activation(), chosen, 1, routes.data(), x.data(), each.data()});
  program.mix(each.data(), routes.data(), chosen, width, x.data(), out.data());
  program.run({rows});
  report("experts", out);
}

// Latent attention goes with an indexer, and the other kind with a window, chunks and sinks.
void check_attention(Pool& pool, CacheType type, bool latent) {
  const int length = between(1, 560), page_size = between(1, 40), turned = 2 * between(0, 35);
  const int kv_heads = latent ? 1 : between(1, 2), heads = kv_heads * between(1, 7);
  const int plain = between(2, 50), key = plain + turned, value = latent ? plain : key;
  const int window = latent ? length : between(1, 2 * length);
  const int chunk = latent ? length : between(1, 2 * length), top = between(1, length);
  const Paging paging{0, ceil_div(length, page_size), page_size, window - 1, false};
  Cache cache{type, paging, kv_heads, key, value, latent}, index_keys{type, paging, 1, key, 0, false};
  const auto storage = place(cache), index_storage = place(index_keys);
  const size_t width = (heads + 2 * kv_heads) * key, size = key;
  const auto rotations = floats(length * turned), scales = floats(length), weight = floats(key);
  const auto qkv = floats(length * width), head_weights = floats(length * heads);
  auto out = floats(length * heads * value), selection = floats(length * top);
  const Positions positions{rotations.data(), length, turned, scales.data(), length,
                            bool(between(0, 1)), window, chunk};
  const float *queries = qkv.data(), *keys = queries + heads * key;
  AttentionInputs in{index_keys, positions, heads, {{queries, width, size, {key, 1e-6f, weight.data()}}},
                     {{keys, width, size}}};
  Program program(pool, length);
  if (latent) program.index({in, head_weights.data(), top, selection.data()});
  in.cache = cache;
  if (latent) in.keys.rotary = {keys + plain, width, size};
  else in.values = {keys + kv_heads * key, width, size};
  program.attend({in, out.data(), latent ? nullptr : head_weights.data(), latent ? selection.data() : nullptr, top});
  for (const int rows : {length, 1}) {
    program.run(last_rows(paging, length, rows));
    report("attention", out);
  }
}

void check_recurrent(Pool& pool, bool is_delta) {
  const int length = between(1, 70), key_heads = between(1, 2), heads = key_heads * between(1, 3);
  const int kernel = between(2, 5);
  const Paging paging{0, ceil_div(length, Scan::kPageSize), Scan::kPageSize, kernel - 1, true};
  const auto vector = floats(heads);
  Scan scan{{paging, 0}, is_delta, heads, key_heads, between(1, 40), between(1, 70),
            vector.data(), vector.data(), is_delta ? nullptr : vector.data()};
  const int channels = int(scan.qkv_width());
  const auto x = floats(length * channels), taps = floats(kernel * channels);
  const auto gates = floats(length * scan.gate_width());
  auto qkv = x, out = floats(length * heads * scan.value_size);
  scan.qkv = qkv.data(), scan.gates = gates.data(), scan.out = out.data();
  Convolve convolve{{paging, 0}, channels, kernel, taps.data(), taps.data(), any_activation(), x.data(), qkv.data()};
  scan.cache.page_floats = scan.page_floats(), convolve.cache.page_floats = convolve.page_floats();
  const auto rows_storage = place(convolve.cache), state_storage = place(scan.cache);
  Program program(pool, length);
  program.convolve(convolve);
  program.scan(scan);
  for (const int rows : {length, 1}) {
    program.run(last_rows(paging, length, rows));
    report("recurrent", out);
  }
}

void check_sampling() {
  const int vocabulary = between(0, 3) ? between(8, 3000) : between(16000, 40000);  // a long sum of masses has several runs
  const auto logits = floats(vocabulary);
  const std::vector<int32_t> history{1, vocabulary - 1, 1};
  const std::vector<float> biases = floats(history.size());
  const std::vector<uint8_t> mask(ceil_div(vocabulary, 8), 0xf7);
  const int top_k = std::max(0, between(-100, 50));
  const double top_p = std::min(10, between(5, 14)) / 10.0, min_p = std::max(0, between(-2, 2)) / 10.0;
  Draw draw{kSample, 5, generator(), 0, 3, between(0, 4) / 2.0, top_k, top_p, min_p, 1.2, 0.1, 0.2, 1,
            history, history, biases, mask};
  if (between(0, 1)) draw.history = draw.bias_ids = {}, draw.mask = {};  // so the logits are read in place
  Drawn drawn = draw_token(logits.data(), vocabulary, draw);
  for (const float part : {float(drawn.token), drawn.logprob, float(drawn.rank)}) {
    drawn.top_logprobs.push_back(part);
  }
  report("sampling", drawn.top_logprobs);
}

}  // namespace

int main() {
  Pool pool(3);
  for (int round = 0; round < 120; round++) {
    check_linear(pool, Format(round % 8), round / 8 % 3 == 1);
    check_experts(pool, Format(round % 8));
    if (round < 40) check_attention(pool, CacheType(round / 2 % 4), round % 2);
    if (round < 20) check_attention(pool, CacheType::int16, false);
    check_recurrent(pool, round % 2);
    check_sampling();
  }
}
