// Checks the arguments of a search for scales, and gives it to an instruction set's kernel.
#include "scale_search.h"

#include <algorithm>
#include <stdexcept>

#include "dispatch.h"

namespace tokenloom {

void search_scales(const std::string& instruction_set, Grid<const float> weights, long bits, long group,
                   std::vector<float> peak_levels, Grid<uint8_t> codes, Grid<int8_t> scales, Grid<float> super_scales) {
  const long rows = weights.shape(0), depth = weights.shape(1);
  if (bits < 2 || bits > 8 || (group != 16 && group != 32) || depth % group || peak_levels.empty() || !(std::ranges::min(peak_levels) >= 1))
    throw std::invalid_argument("a search needs 2 to 8 bits, whole groups of 16 or 32, and levels of 1 or more to try");
  auto has = [=](const auto& grid, long inputs) { return (long)grid.shape(0) == rows && (long)grid.shape(1) == (depth + inputs - 1) / inputs; };
  if (!has(codes, 1) || !has(scales, group) || !has(super_scales, kSuperGroup)) throw std::invalid_argument("the results do not fit the weights");

  const auto kernel = path_named(instruction_set).kernels->search_scales;
  kernel({weights.data(), rows, depth, bits, group, peak_levels.data(), (long)peak_levels.size(), std::ranges::min(peak_levels), codes.data(),
          scales.data(), super_scales.data()});
}

}  // namespace tokenloom
