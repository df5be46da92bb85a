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

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

struct Tasks {
  uint32_t begin, end;

  explicit operator bool() const { return begin < end; }
  uint64_t packed() const { return begin | uint64_t(end) << 32; }
  static Tasks unpack(uint64_t range) { return {uint32_t(range), uint32_t(range >> 32)}; }
};

// A quarter of what is left. A claim waits for the thread's stores to land, so they should be few.
Tasks claim(std::atomic<uint64_t>& range, bool from_front) {
  for (uint64_t seen = range.load(); const Tasks left = Tasks::unpack(seen);) {
    const uint32_t count = (left.end - left.begin + 3) / 4, cut = from_front ? left.begin + count : left.end - count;
    const Tasks front{left.begin, cut}, back{cut, left.end};
    if (range.compare_exchange_weak(seen, (from_front ? back : front).packed())) return from_front ? front : back;
  }
  return {};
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
  if (count == 1) return call(state, 0), count_progress();
  const std::lock_guard own_turn(turn_);
  keep_helpers_away();
  jobs_++;
  const auto first = [&](uint64_t thread) { return uint32_t((count * thread + threads() - 1) / threads()); };
  for (int thread = 0; thread < threads(); thread++) {
    Share& share = shares_[thread];
    share.state = state, share.call = call;
    share.range.store(Tasks{first(thread), first(thread + 1)}.packed(), std::memory_order_release);
    share.job.store(jobs_, std::memory_order_release);
  }
  std::atomic_thread_fence(std::memory_order_seq_cst);  // or a helper could fall asleep unseen
  started_.notify();
  left_to_helpers_ += count;
  const auto is_done = [this] { return helped_ == left_to_helpers_; };
  for (int offset = 0; offset < threads() && (offset == 0 || !is_done()); offset++) left_to_helpers_ -= work_on(0, offset);
  finished_.wait(is_done);
}

// Empties the share that is `offset` after the thread's own, and returns how many tasks it ran.
//
// A job is read only after a claim, and cannot end before those tasks are counted. So a thread
// that arrives late never mixes up two jobs.
int Pool::work_on(int thread, int offset) {
  Share& share = shares_[(thread + offset) % threads()];
  int done = 0;
  while (const Tasks tasks = claim(share.range, offset == 0)) {
    const Call call = share.call;
    const void* state = share.state;
    for (uint32_t task = tasks.begin; task < tasks.end; task++, done++) {
      call(state, int(task));
      if (thread == 0) count_progress();
    }
  }
  return done;
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_;) {
    started_.wait([&] { return shares_[thread].job != seen || stopping_; });
    seen = shares_[thread].job;
    for (int offset = 0; offset < threads(); offset++) {
      if (const int done = work_on(thread, offset)) helped_ += done, finished_.notify();
    }
  }
}

}  // namespace STANCHION_ISA
