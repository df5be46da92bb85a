// Stalls one helper in mid-task, many times. For each, prints the CPU that the caller had, and then the
// CPUs that the helper could use: before the stall, at its end, and after the job.
#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <string>

#include "pool.h"

std::string cpus_of(pthread_t thread) {
  cpu_set_t allowed;
  pthread_getaffinity_np(thread, sizeof allowed, &allowed);
  std::string listed;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
    if (CPU_ISSET(cpu, &allowed)) listed += (listed.empty() ? "" : ",") + std::to_string(cpu);
  }
  return "[" + listed + "]";
}

int main(int, char** arguments) {
  STANCHION_ISA::Pool pool(std::atoi(arguments[1]));
  for (int job = 0; job < 40; job++) {
    std::atomic<bool> has_begun = false;
    pthread_t helper;
    std::string before, during;
    int cpu;
    pool.run(pool.threads(), [&](int task) {
      if (task == pool.threads() - 1) {
        before = cpus_of(helper = pthread_self());
        has_begun = true;
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        during = cpus_of(helper);
      }
      while (!has_begun) std::this_thread::yield();  // or the caller could take the last task itself
      if (task == 0) cpu = sched_getcpu();
    });
    std::printf("[%d, %s, %s, %s]\n", cpu, before.c_str(), during.c_str(), cpus_of(helper).c_str());
  }
}
