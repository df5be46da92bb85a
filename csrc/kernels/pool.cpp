#include "pool.h"

#include <chrono>
#include <stdexcept>
#include <utility>

#include "placement.h"

namespace STANCHION_ISA {
namespace {

// The next op is microseconds away, so a thread spins before it sleeps.
constexpr auto kSpinTime = std::chrono::microseconds(100);
// Meanwhile, a caller looks this often for a helper that has stalled.
constexpr auto kPatience = kSpinTime / 4;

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

// False if the time ran out first.
template <class Condition>
bool spin_until(Condition holds, std::chrono::microseconds time) {
  if (holds()) return true;
  const auto deadline = std::chrono::steady_clock::now() + time;
  do {
    for (int i = 0; i < 64; i++, relax()) {
      if (holds()) return true;
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

template <class Condition>
void Pool::Signal::sleep_until(Condition holds) {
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
  statuses_ = std::vector<Status>(threads);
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
  const int cpu = current_cpu();
  if (cpu < 0 || std::exchange(callers_cpu_, cpu) == cpu) return;
  for (std::thread& helper : helpers_) keep_off(helper, cpu);
}

// A helper that stopped running in mid-job, most likely because another program took its CPU.
std::thread* Pool::straggler() {
  for (int thread = 1; thread < threads(); thread++) {
    if (statuses_[thread].is_working && is_stalled(helpers_[thread - 1])) return &helpers_[thread - 1];
  }
  return nullptr;
}

// Helpers are kept off the caller's CPU, which would idle while it sleeps. So it lends that to a straggler.
void Pool::wait_for_helpers() {
  const auto has_ended = [this] { return is_done(); };
  std::thread* borrower = nullptr;
  for (int turn = 0; turn < kSpinTime / kPatience && !borrower; turn++) {
    if (spin_until(has_ended, kPatience)) return;
    borrower = straggler();
  }
  if (borrower) pin(*borrower, current_cpu());
  finished_.sleep_until(has_ended);
  if (borrower) keep_off(*borrower, callers_cpu_);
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
  for (int offset = 0; offset < threads() && (offset == 0 || !is_done()); offset++) left_to_helpers_ -= work_on(0, offset);
  wait_for_helpers();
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
    const auto is_called = [&] { return shares_[thread].job != seen || stopping_; };
    if (!spin_until(is_called, kSpinTime)) started_.sleep_until(is_called);
    seen = shares_[thread].job;
    statuses_[thread].is_working.store(true, std::memory_order_relaxed);
    for (int offset = 0; offset < threads(); offset++) {
      if (const int done = work_on(thread, offset)) helped_ += done, finished_.notify();
    }
    statuses_[thread].is_working.store(false, std::memory_order_relaxed);
  }
}

}  // namespace STANCHION_ISA
