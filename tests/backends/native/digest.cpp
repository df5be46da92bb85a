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

Batch rows_only(int rows) { return {{}, std::vector<int>(rows)}; }

struct RandomMatrix {
  Matrix matrix;
  std::vector<uint8_t> storage;

  RandomMatrix(Pool& pool, Format format, int outputs, int inputs, bool gated)
      : matrix{format, outputs, inputs, gated, is_float(format) ? inputs : 32 * between(1, 4),
               bool(between(0, 1))},
        storage(matrix.bytes()) {
    matrix.data = storage.data();
    const size_t rows = matrix.stored_rows(), width = ceil_div(bits_of(format), 8);
    std::vector<uint8_t> values(rows * inputs * width), zeros(rows * matrix.groups());
    for (size_t i = 0; i < values.size(); i++) {
      const bool holds_exponent = !is_integer(format) && i % width == width - 1;
      values[i] = uint8_t(holds_exponent ? (between(0, 255) & 0x83) | 0x38 : between(0, 255));
    }
    // A few zeros, since those do not squeeze.
    for (int i = 0; i < 3; i++) std::fill_n(&values[between(0, rows * inputs - 1) * width], width, 0);
    for (uint8_t& zero : zeros) zero = uint8_t(between(0, format == Format::int4 ? 16 : 255));
    matrix.write_rows(pool, 0, {int(rows), values.data(), floats(zeros.size()).data(), zeros.data()});
    matrix.squeeze();
  }
};

void check_linear(Pool& pool, Format format) {
  const int rows = between(1, 30), outputs = between(1, 70), inputs = between(1, 200);
  RandomMatrix weights(pool, format, outputs, inputs, between(0, 1));
  const auto bias = floats(weights.matrix.stored_rows()), residual = floats(rows * outputs);
  const auto scale = floats(inputs), shift = floats(inputs);
  auto x = floats(rows * inputs), out = floats(rows * outputs);
  weights.matrix.bias = bias.data();
  Program program(pool, rows);
  program.embed(weights.matrix, x.data());
  program.norm(x.data(), {inputs, 1e-5f, scale.data(), shift.data()}, x.data());
  program.linear(x.data(), weights.matrix, residual.data(), out.data());
  Batch batch = rows_only(rows);
  for (int& token : batch.tokens) token = between(0, outputs - 1);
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
  const Router router{3 * size, chosen, bool(between(0, 1)), bias.data(), 3, 2, 2, true, 2.5f};
  program.route(logits.data(), router, routes.data());
  program.expert_linear({experts, chosen, 1, routes.data(), x.data(), each.data()});
  program.mix(each.data(), routes.data(), chosen, width, x.data(), out.data());
  program.run(rows_only(rows));
  report("experts", out);
}

void check_attention(Pool& pool, FloatType type, bool latent) {
  const int length = between(1, 560), page_size = between(1, 40), turned = 2 * between(1, 35);
  const int kv_heads = latent ? 1 : between(1, 2), heads = kv_heads * between(1, 7);
  const int plain = latent ? between(1, 50) : 0, key = plain + turned, value = latent ? plain : key;
  Cache cache{type, ceil_div(length, page_size), page_size, kv_heads, key, value, latent};
  std::vector<uint8_t> storage(cache.bytes(), 0xff);
  cache.data = storage.data();
  const size_t width = (heads + 2 * kv_heads) * key, size = key;
  const auto rotations = floats(length * turned), scales = floats(length), weight = floats(turned);
  const auto qkv = floats(length * width);
  auto out = floats(length * heads * value);
  const int window = between(1, 2 * length), chunk = between(1, 2 * length);
  const Positions positions{rotations.data(), length, turned, scales.data(), length,
                            bool(between(0, 1)), window, chunk};
  const float *queries = qkv.data(), *keys = queries + heads * key;
  Program program(pool, length);
  program.attend({cache, positions, heads,
                  {queries, width, size}, {queries + plain, width, size, {turned, 1e-6f, weight.data()}},
                  {keys, width, size}, {keys + plain, width, size},
                  {keys + kv_heads * key, width, size}, out.data()});
  std::vector<int> pages(cache.pages);
  std::iota(pages.rbegin(), pages.rend(), 0);
  for (const int rows : {length, 1}) {
    program.run({{{length - rows, 0, rows, pages}}, std::vector<int>(rows)});
    report("attention", out);
  }
}

void check_sampling() {
  const int vocabulary = between(8, 3000);
  const auto logits = floats(vocabulary);
  const std::vector<int32_t> history{1, vocabulary - 1, 1};
  const std::vector<float> biases = floats(history.size());
  const std::vector<uint8_t> mask(ceil_div(vocabulary, 8), 0xf7);
  const Draw draw{kSample, 5, generator(), 0, 3, between(0, 4) / 2.0, between(0, 50),
                  between(5, 10) / 10.0, between(0, 2) / 10.0, 1.2, 0.1, 0.2, 1,
                  history, history, biases, mask};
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
    check_linear(pool, Format(round % 6));
    check_experts(pool, Format(round % 6));
    if (round < 36) check_attention(pool, FloatType(round % 3), round % 2);
    check_sampling();
  }
}
