#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace STANCHION_ISA {

// Runs numbered tasks on a fixed set of threads, the caller's among them.
//
// Each thread starts with a consecutive share of the tasks, so it reads memory as one stream,
// and then takes from the far end of the others' shares. A job ends when its tasks are done, not
// when every thread has seen it: one that lost its core before it claimed any delays nobody.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Grows as tasks finish. Any thread may read it, to tell a slow step from a stuck one.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // Calls task(0) to task(count - 1), which must not throw. Callers take turns.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task, [](const void* state, int i) { (*static_cast<const Task*>(state))(i); });
  }

  // The same, for steps too small to be a task each.
  template <class Step>
  void run(int count, int per_task, const Step& step) {
    run((count + per_task - 1) / per_task, [&](int task) {
      for (int i = task * per_task; i < std::min(count, (task + 1) * per_task); i++) step(i);
    });
  }

 private:
  using Call = void (*)(const void*, int);

  // All that a thread needs to start, in one line, since a line takes up to 200 ns from core to core.
  struct alignas(64) Share {
    std::atomic<uint64_t> range{0};  // unclaimed tasks: the first in the low half and the end in the high half
    std::atomic<uint64_t> job{0};    // its number, which wakes the owner even if there is no task for it
    const void* state = nullptr;
    Call call = nullptr;
  };

  // In a line of its own, which other threads seldom read.
  struct alignas(64) Status {
    std::atomic<bool> is_working{false};
  };

  class Signal {
   public:
    template <class Condition>
    void sleep_until(Condition holds);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void run(int count, const void* state, Call call);
  int work_on(int thread, int offset);
  void count_progress() { progress_.store(progress() + 1, std::memory_order_relaxed); }
  void serve(int thread);
  void stop();
  void keep_helpers_away();
  bool is_done() const { return helped_ == left_to_helpers_; }
  std::thread* straggler();
  void wait_for_helpers();

  std::vector<Share> shares_;
  std::vector<Status> statuses_;
  std::vector<std::thread> helpers_;
  std::atomic<bool> stopping_{false};
  Signal started_, finished_;
  alignas(64) std::atomic<uint64_t> helped_{0};  // tasks that helpers have finished, in all jobs
  alignas(64) std::mutex turn_;                  // only callers write from here on
  std::atomic<uint64_t> progress_{0};
  uint64_t jobs_ = 0, left_to_helpers_ = 0;
  int callers_cpu_ = -1;
};

}  // namespace STANCHION_ISA
