#pragma once

#include <cstddef>
#include <vector>

namespace STANCHION_ISA {

// Working memory that starts on a cache line and only grows. Growing loses the contents.
class Scratch {
 public:
  float* floats(size_t count) {
    const size_t needed = count / kLineFloats + 1;
    if (lines_.size() < needed) lines_ = std::vector<Line>(needed);
    return reinterpret_cast<float*>(lines_.data());
  }

 private:
  static constexpr size_t kLineFloats = 16;
  struct alignas(64) Line {
    float values[kLineFloats];
  };
  std::vector<Line> lines_;
};

}  // namespace STANCHION_ISA
