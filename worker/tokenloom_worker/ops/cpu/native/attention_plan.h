// Cuts one step's attention into tiles, so that every thread has work even when a few sequences have it all.
#pragma once

#include <vector>

#include "kernel_table.h"

namespace tokenloom {

struct AttentionPlan {
  std::vector<AttentionTile> wholes;  // one for each KV head and run of tokens
  std::vector<AttentionTile> tiles;   // those, some cut by tokens or by keys
  std::vector<AttentionTile> merges;  // those that were cut by keys

  // Makes the other two from `wholes`. Returns how many floats their parts take.
  long divide(const AttentionArgs& a, long threads);
};

}  // namespace tokenloom
