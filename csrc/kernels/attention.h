#pragma once

#include "heads.h"
#include "scratch.h"

namespace STANCHION_ISA {

// Stores its rows' keys and values, and then attends from the cache alone.
struct Attention {
  AttentionInputs in;
  float* out;
  const float* sinks = nullptr;  // one for each head, or null
  // An Indexer's output, `top` wide, or null. Only for one KV head whose values are in its keys.
  const float* selection = nullptr;
  int top = 0;
  bool joins = false;  // a row sees the whole of its joined range

  void run(Pool& pool, Scratch& scratch, const Batch& batch) const;
};

// As stanchion.ops.Indexer defines it. Its cache has one head, and no values.
struct Indexer {
  AttentionInputs in;
  const float* weights;  // for each row and head
  int top;
  float* out;

  void run(Pool& pool, Scratch& scratch, const Batch& batch) const;
};

}  // namespace STANCHION_ISA
