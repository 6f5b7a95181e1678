#pragma once

#include <memory>
#include <vector>

#include "memory.h"
#include "runtime.h"

namespace foredraft {

// Activations, a row for each token. A row has room for its width rounded up to whole blocks.
struct Rows {
  float* data;
  int count, width;

  // The extra line keeps the rows of a wide value from competing for one cache set.
  static size_t stride_for(int width) { return size_t(round_up(width, kBlock)) + kLanes; }
  size_t stride() const { return stride_for(width); }
  float* operator[](int row) const { return data + row * stride(); }
};

// The weights of a linear layer or an embedding table, in panels.
class Matrix {
 public:
  // `emphasis` is empty, or says how much each input's precision matters to a quantized format.
  Matrix(std::shared_ptr<Runtime> runtime, Format format, int outputs, int inputs,
         std::vector<float> emphasis);

  static size_t bytes_for(Format format, int outputs, int inputs);

  // Takes `count` rows of a checkpoint, from a multiple of 16 on. Threads may fill separate rows.
  void fill(int first, int count, Format source_format, const char* source);

  void read_row(int row, float* out) const;

  // out = x Wᵀ + bias + residual, for the listed panels, which must be an even number.
  // `next` is the matrix that will be needed after this one, or null.
  void multiply(const Rows& x, const std::vector<int>& panels, const float* bias,
                const Rows* residual, const Rows& out, Buffer& scratch, const Matrix* next) const;

  const Runtime& runtime() const { return *runtime_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int panels() const { return round_up(outputs_, 2 * kLanes) / kLanes; }

 private:
  int blocks() const { return divide_up(inputs_, kBlock); }
  char* panel(int index) const { return data_.data() + index * panel_bytes(format_, blocks()); }

  std::shared_ptr<Runtime> runtime_;
  Format format_;
  int outputs_, inputs_;
  std::vector<float> emphasis_;
  Buffer data_;
};

constexpr int kMaxWidth = 1 << 24;

}  // namespace foredraft
