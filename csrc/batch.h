#pragma once

#include <vector>

namespace STANCHION_ISA {

// Consecutive rows of a batch that continue one sequence.
struct Span {
  int start;  // the position of the first row
  int first_row;
  int rows;
  std::vector<int> pages;
};

struct Batch {
  std::vector<Span> spans;
  std::vector<int> tokens;  // one per row

  int rows() const { return int(tokens.size()); }
};

}  // namespace STANCHION_ISA
