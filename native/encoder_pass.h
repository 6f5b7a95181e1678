#pragma once

#include <memory>
#include <vector>

#include "program.h"

namespace foredraft {

// A pass over one whole chain that can pause, so that other passes run in between. An encoder's
// tokens see each other, so it cannot be split by position as a prefill is. It goes operation by
// operation, a band of tokens at a time, and gives the bits that `Program::forward` gives.
class EncoderPass {
 public:
  // The KV cache is empty. `features` is [token][feature width] if the program reads any, and
  // must outlive the pass.
  EncoderPass(std::shared_ptr<Program> program, std::shared_ptr<Cache> cache,
              std::vector<int> tokens, const float* features, size_t feature_floats);
  EncoderPass(const EncoderPass&) = delete;

  // Computes at least one band, and more until the time is up. True once all is computed.
  bool advance(double seconds);
  // The last value, with a row for each token.
  Dense result() const;

 private:
  bool finished() const { return index_ == count_; }
  void run_band();

  std::shared_ptr<Program> program_;
  std::shared_ptr<Cache> cache_;
  std::unique_ptr<Batch> batch_;
  const float* features_;
  std::vector<Buffer> buffers_;
  std::unique_ptr<Program::Values> values_;
  int count_ = 0;              // Of operations, when the pass began.
  int index_ = 0, first_ = 0;  // The operation and the token that come next.
  bool keys_written_ = false;  // For that operation, if it is an encoder's attention.
};

}  // namespace foredraft
