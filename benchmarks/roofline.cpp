// Prints this machine's two ceilings: bytes read from memory, and float32 operations, a second.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#if defined(__AVX512F__)
constexpr int kWidth = 64;
#elif defined(__AVX2__)
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif
using Vec = float __attribute__((vector_size(kWidth)));

constexpr size_t kBytes = 768 << 20;
constexpr int kStreams = 4, kChains = 12, kSteps = 10'000'000, kTries = 7;
volatile float sink, factor = 0.999f;

double read_rate(const Vec* buffer) {
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const size_t length = kBytes / kWidth / omp_get_num_threads() / kStreams;
    const Vec* mine = buffer + length * kStreams * omp_get_thread_num();
    Vec sums[kStreams] = {};
    for (size_t i = 0; i < length; i++) {
      for (int s = 0; s < kStreams; s++) sums[s] += mine[s * length + i];
    }
    for (const Vec& sum : sums) {
      for (int lane = 0; lane < kWidth / 4; lane++) sink = sum[lane];
    }
  }
  return kBytes / (omp_get_wtime() - start);
}

double arithmetic_rate() {
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const Vec x = Vec{} + factor;
    Vec chains[kChains], total = {};
    for (int c = 0; c < kChains; c++) chains[c] = x + float(c);
    for (int i = 0; i < kSteps; i++) {
      for (int c = 0; c < kChains; c++) chains[c] = chains[c] * x + x;
    }
    for (int c = 0; c < kChains; c++) total += chains[c];
    for (int lane = 0; lane < kWidth / 4; lane++) sink = total[lane];
  }
  return kWidth / 2.0 * kSteps * kChains * omp_get_max_threads() / (omp_get_wtime() - start);
}

int main() {
  void* buffer = std::aligned_alloc(2 << 20, kBytes);
  madvise(buffer, kBytes, MADV_HUGEPAGE);
  std::memset(buffer, 0x3c, kBytes);
  double read = 0, arithmetic = 0;
  for (int i = 0; i < kTries; i++) {
    read = std::max(read, read_rate(static_cast<Vec*>(buffer)));
    arithmetic = std::max(arithmetic, arithmetic_rate());
  }
  std::printf("%.0f %.0f\n", read, arithmetic);
}
