#pragma once

#include <memory>

#include "memory.h"
#include "runtime.h"

namespace foredraft {

// Measures the two limits of a pass with a runtime's own threads and instruction set.
class Roofline {
 public:
  Roofline(std::shared_ptr<Runtime> runtime, size_t bytes);

  // Reads the buffer once, in 1 to 4 streams a thread.
  double bytes_per_second(int streams, int prefetch_distance);
  double multiply_adds_per_second(Format format);

 private:
  std::shared_ptr<Runtime> runtime_;
  Buffer data_;
};

}  // namespace foredraft
