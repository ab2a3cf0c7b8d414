// Which instruction sets this build has and this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernel_table.h"

namespace tokenloom {

struct Path {
  std::string name;
  const Kernels* kernels;
  const UnitKernels* unit = nullptr;
};

// The default comes first.
std::vector<Path> runnable_paths();

Path path_named(const std::string& name);

}  // namespace tokenloom
