#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "pool.h"

namespace foredraft {

// The kernels that this CPU can run, fastest first.
const std::vector<const Kernels*>& available_kernels();

// What holds for a format in every kernel set.
const FormatTraits& traits_of(Format format);
int format_count();

// The kernels and threads that a group of models shares. They run one pass at a time.
struct Runtime {
  Runtime(const std::string& kernels_name, int threads);

  const Kernels& kernels;
  Pool pool;
  std::mutex busy;
  std::vector<int> numa_nodes;  // That new matrices are spread over. Empty leaves it to the system.
  std::atomic<bool> interrupted{false};  // While it is set, `Program::forward` gives up.
};

}  // namespace foredraft
