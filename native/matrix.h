#pragma once

#include <array>
#include <memory>
#include <vector>

#include "memory.h"
#include "runtime.h"

namespace foredraft {

// [token][width], with the width padded to a multiple of kPadding.
struct Activations {
  float* data;
  int count, width;

  // The extra line keeps the tokens of a wide value from competing for one set of the CPU's cache.
  static size_t stride_for(int width) { return size_t(round_up(width, kPadding)) + kLanes; }
  size_t stride() const { return stride_for(width); }
  float* operator[](int token) const { return data + token * stride(); }
};

// How many values of element-wise work are worth a task, and so a cut of a wide token.
constexpr int kTaskFloats = 4096;

// Calls body(token, first, end) to cover all of a value. If its tokens are too few for the threads,
// they are cut at multiples of kPadding columns.
template <class Body>
void for_each_part(Pool& pool, int tokens, int width, const Body& body) {
  const int wanted = pool.parallelism() / std::max(tokens, 1);
  const int cuts = std::max(1, std::min(wanted, 2 * width / kTaskFloats));
  const int columns = round_up(divide_up(width, cuts), kPadding), parts = divide_up(width, columns);
  const int group = std::max(1, kTaskFloats / width);
  pool.run(divide_up(tokens, group) * parts, [&](int task, int) {
    const int first = task % parts * columns, leading = task / parts * group;
    for (int token = leading; token < std::min(tokens, leading + group); ++token) {
      body(token, first, std::min(width, first + columns));
    }
  });
}

// The weights of a linear layer or an embedding table, in panels.
class Matrix {
 public:
  // `channel_scales` is empty, or has an activation scale for each input. Only formats that are
  // quantized at load use them.
  Matrix(std::shared_ptr<Runtime> runtime, Format format, int outputs, int inputs,
         std::vector<float> channel_scales);

  static size_t bytes_for(Format format, int outputs, int inputs);
  // Of one row in a checkpoint.
  static size_t stored_row_bytes(Format format, int inputs);

  // Takes `count` rows of a checkpoint, from a multiple of 16 on. Threads may fill separate rows.
  // They are in this matrix's format, or in any stored one if it is quantized at load.
  void fill(int first, int count, Format source_format, const char* source);

  void read_row(int row, float* out) const;

  // out = x Wᵀ + bias + residual, for the listed panels, which must be an even number.
  // `next` is the matrix that will be needed after this one, or null.
  void multiply(const Activations& x, const std::vector<int>& panels, const float* bias,
                const Activations* residual, const Activations& out, Buffer& scratch,
                const Matrix* next) const;

  // The steps of `multiply`, for a product that takes other tokens for each run of panels.
  // Prepared inputs are [block][token], for at most `band_tokens` tokens.
  int band_tokens() const;
  size_t prepared_bytes(int tokens) const;
  void prepare(const float* x, int token, int tokens, void* prepared) const;
  // The same, from a token that was prepared alone.
  void copy_prepared(const void* alone, int token, int tokens, void* prepared) const;
  // The two panels write `columns` of the tokens from `first` on. `bias` is by row, or null.
  void multiply_pair(std::array<int, 2> panels, std::array<int, 2> columns, const void* prepared,
                     int first, int tokens, const float* bias, const Activations* residual,
                     const Activations& out) const;
  // Whether it can take the inputs that another has prepared.
  bool prepares_like(const Matrix& other) const;

  // Lets threads that wait fetch its first weights.
  void expect() const { runtime_->pool.expect(data_.data(), data_.size() / 2); }

  const Runtime& runtime() const { return *runtime_; }
  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  int panels() const { return round_up(outputs_, 2 * kLanes) / kLanes; }

 private:
  void prepare_part(const float* x, int first, int end, int token, int tokens,
                    void* prepared) const;
  int blocks() const { return divide_up(inputs_, format_.traits.block); }
  char* panel(int index) const {
    return data_.data() + index * format_.traits.panel_bytes(blocks());
  }

  std::shared_ptr<Runtime> runtime_;
  const FormatKernels& format_;
  int outputs_, inputs_;
  std::vector<float> channel_scales_;
  Buffer data_;
};

// The exact values of a checkpoint's rows, as [row][input].
void widen(Format format, const char* rows, int count, int inputs, float* out);

constexpr int kMaxWidth = 1 << 24;

}  // namespace foredraft
