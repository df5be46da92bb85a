#include "placement.h"

#if defined(__linux__)
#include <pthread.h>
#include <sched.h>
#include <time.h>
#endif

namespace STANCHION_ISA {

#if defined(__linux__)

int current_cpu() { return sched_getcpu(); }

void keep_off(std::thread& thread, int cpu) {
  cpu_set_t others;
  if (sched_getaffinity(0, sizeof others, &others) != 0) return;
  if (CPU_COUNT(&others) > 1) CPU_CLR(cpu, &others);
  pthread_setaffinity_np(thread.native_handle(), sizeof others, &others);
}

void pin(std::thread& thread, int cpu) {
  cpu_set_t only;
  if (sched_getaffinity(0, sizeof only, &only) != 0) return;  // `keep_off` could not undo it
  CPU_ZERO(&only);
  CPU_SET(cpu, &only);
  pthread_setaffinity_np(thread.native_handle(), sizeof only, &only);
}

// A running thread's clock is brought up to date each time that it is read.
bool is_stalled(std::thread& thread) {
  clockid_t clock;
  timespec first, second;
  return pthread_getcpuclockid(thread.native_handle(), &clock) == 0 && clock_gettime(clock, &first) == 0 &&
         clock_gettime(clock, &second) == 0 && first.tv_nsec == second.tv_nsec;
}

#else

int current_cpu() { return -1; }
void keep_off(std::thread&, int) {}
void pin(std::thread&, int) {}
bool is_stalled(std::thread&) { return false; }

#endif

}  // namespace STANCHION_ISA
