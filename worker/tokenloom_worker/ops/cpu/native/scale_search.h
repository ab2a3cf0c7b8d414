// Quantizes floats to a block format, trying several scales for each group. ops/scale_search.py defines the result.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>
#include <string>
#include <vector>

namespace tokenloom {

template <class T>
using Grid = nanobind::ndarray<T, nanobind::ndim<2>, nanobind::c_contig, nanobind::device::cpu>;

// The rows of `weights` are whole groups. The last three arguments receive the result.
void search_scales(const std::string& instruction_set, Grid<const float> weights, long bits, long group,
                   std::vector<float> peak_levels, Grid<uint8_t> codes, Grid<int8_t> scales, Grid<float> super_scales);

}  // namespace tokenloom
