// Which CPUs a thread may use. These are hints: they do nothing outside Linux, or if it refuses.
#pragma once

#include <thread>

namespace STANCHION_ISA {

// The calling thread's, or -1.
int current_cpu();

// Gives the thread all of the caller's CPUs except `cpu`. If that is the only one, they share it.
void keep_off(std::thread& thread, int cpu);

void pin(std::thread& thread, int cpu);

// Whether it has no CPU at this moment.
bool is_stalled(std::thread& thread);

}  // namespace STANCHION_ISA
