#include "pool.h"

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#endif

#include <chrono>
#include <stdexcept>
#include <utility>

namespace STANCHION_ISA {
namespace {

constexpr auto kSpinTime = std::chrono::microseconds(100);
constexpr int kNoTask = -1;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

int claim(std::atomic<uint64_t>& range, bool from_front) {
  uint64_t seen = range.load();
  while (uint32_t(seen) < seen >> 32) {
    if (range.compare_exchange_weak(seen, from_front ? seen + 1 : seen - (uint64_t{1} << 32))) {
      return from_front ? int(uint32_t(seen)) : int(seen >> 32) - 1;
    }
  }
  return kNoTask;
}

}  // namespace

template <class Condition>
void Pool::Signal::wait(Condition holds) {
  if (holds()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 64; i++, relax()) {
      if (holds()) return;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  sleepers_++;
  changed_.wait(lock, holds);
  sleepers_--;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  { std::lock_guard wait_for_sleeper(mutex_); }
  changed_.notify_all();
}

Pool::Pool(int threads) {
  if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; thread++) {
      helpers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  job_++;
  started_.notify();
  for (std::thread& helper : helpers_) helper.join();
}

// Linux tends to wake a thread on the waker's CPU, above all in a virtual machine, and takes
// milliseconds to part them again. A step is only a few of those.
void Pool::keep_helpers_away() {
#if defined(__linux__)
  const int cpu = sched_getcpu();
  cpu_set_t others;
  if (cpu < 0 || std::exchange(callers_cpu_, cpu) == cpu || sched_getaffinity(0, sizeof others, &others) != 0) return;
  if (CPU_COUNT(&others) > 1) CPU_CLR(cpu, &others);
  for (std::thread& helper : helpers_) pthread_setaffinity_np(helper.native_handle(), sizeof others, &others);
#endif
}

void Pool::run(int count, const void* state, Call call) {
  if (count == 0) return;
  if (count == 1) {
    call(state, 0);
    progress_.fetch_add(1, std::memory_order_relaxed);
    return;
  }
  const std::lock_guard own_turn(turn_);
  keep_helpers_away();
  state_ = state;
  call_ = call;
  unfinished_ = count;
  for (uint64_t thread = 0, n = shares_.size(); thread < n; thread++) {
    shares_[thread].range = count * thread / n | count * (thread + 1) / n << 32;
  }
  job_++;
  started_.notify();
  work(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

// The job is read only after a claim, and cannot end before that task is counted. So a thread
// that arrives late never mixes up two jobs.
void Pool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); offset++) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % threads()].range;
    for (int task; (task = claim(range, offset == 0)) != kNoTask; done++) {
      call_(state_, task);
      if (thread == 0) progress_.fetch_add(1, std::memory_order_relaxed);
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.notify();
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0;; work(thread)) {
    started_.wait([&] { return job_ != seen; });
    seen = job_;
    if (stopping_) return;
  }
}

}  // namespace STANCHION_ISA
