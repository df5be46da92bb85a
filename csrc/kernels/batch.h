#pragma once

#include <algorithm>
#include <array>
#include <vector>

namespace STANCHION_ISA {

constexpr int kNoPage = -1;  // in a recurrent group's table: the page is not kept
constexpr int kNoSlot = -1;  // as a row's adapter
constexpr int kAxes = 3;

using Coordinates = std::array<int, kAxes>;

// Positions whose rows see each other.
struct Joined {
  int start, end;
};

// Consecutive rows of a batch that continue one sequence.
struct Span {
  int start;  // the position of the first row
  int first_row;
  int rows;
  std::vector<std::vector<int>> tables;  // one for each cache group
  std::vector<Joined> joined = {};       // in order
  std::vector<Coordinates> coordinates = {};  // one per row, if they are not the positions

  int end() const { return start + rows; }
  int position(int row) const { return start + row - first_row; }
  int row(int position) const { return first_row + position - start; }
  int coordinate(int row, int axis) const {
    return coordinates.empty() ? position(row) : coordinates[row - first_row][axis];
  }

  // The range that holds a position, or else that position alone.
  Joined joined_with(int position) const {
    const auto range = std::ranges::upper_bound(joined, position, {}, &Joined::end);
    return range != joined.end() && range->start <= position ? *range : Joined{position, position + 1};
  }
};

struct Batch {
  int rows = 0;
  std::vector<Span> spans = {};  // the head's rows have none, and no tokens
  std::vector<int> tokens = {};  // one per row
  std::vector<int> slots = {};   // of each row's adapter, if any row has one

  const int* slots_or_null() const { return slots.empty() ? nullptr : slots.data(); }

  const Span& span_of(int row) const {
    return std::ranges::upper_bound(spans, row, {}, &Span::first_row)[-1];
  }
};

// A span's pages, indexed as if its table began at position 0.
struct PageTable {
  const int* pages;
  int first, end;

  int operator[](int index) const { return pages[index - first]; }
};

// A stanchion.types.cache.CacheGroup, with its place among the groups and its number of pages.
struct Paging {
  int group;
  int pages;
  int page_size;
  int reach;  // the largest int, if all pages are held
  bool is_recurrent;

  bool operator==(const Paging&) const = default;

  PageTable table(const Span& span) const {
    const int first = std::max(0, span.start - reach) / page_size;
    return {span.tables[group].data(), first, first + int(span.tables[group].size())};
  }
};

}  // namespace STANCHION_ISA
