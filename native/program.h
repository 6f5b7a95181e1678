#pragma once

#include <memory>
#include <vector>

#include "operations.h"

namespace foredraft {

// A model as a list of operations. Each yields one numbered value, and the last yields the logits.
class Program {
 public:
  struct Result {
    std::unique_ptr<float[]> data;
    size_t rows, width;

    // A dense copy. With `panels`, the other columns are minus infinity.
    static Result of(const Rows& rows, const std::vector<int>& panels = {});
  };

  Program(std::shared_ptr<Runtime> runtime, int context);
  Program(const Program&) = delete;

  // Appends an operation on earlier values, and returns the number of its own.
  int add(const Operation& operation, const std::vector<int>& inputs);

  // The same model and caches, but with some values replaced by earlier ones, as (value, earlier).
  // Operations that nothing needs any more are left out.
  std::unique_ptr<Program> bypassing(const std::vector<std::pair<int, int>>& shortcuts) const;

  std::shared_ptr<Cache> new_cache(Format format);

  // `panels` ascends and names the groups of 16 tokens to score; the rest get minus infinity.
  // Empty means all. `given` has a dense row for each token, if the program reads such rows.
  Result forward(const std::vector<Segment>& segments, std::vector<int> panels,
                 const float* given = nullptr, size_t given_floats = 0);

 private:
  friend class EncoderPass;

  struct Node {
    Operation operation;
    std::vector<int> inputs;
    int layer, last_reader;
    const Matrix* next_matrix;
  };

  // The values of one pass. Each keeps its buffer until the last operation that reads it.
  class Values {
   public:
    Values(const Program& program, std::vector<Buffer>& buffers);
    const Rows& operator[](int index) const { return rows_[index]; }
    const Rows& place(int index, int count);
    // Drops the other rows of the values that are still needed at an operation.
    void keep_only(const std::vector<int>& kept, int at);

   private:
    bool is_live(int value, int at) const;

    const std::vector<Node>& nodes_;
    std::vector<Buffer>& buffers_;
    std::vector<Rows> rows_;
    std::vector<int> holders_;  // The value in each buffer.
  };

  // Checks the segments against this program.
  Batch lay_out(const std::vector<Segment>& segments, size_t given_floats) const;
  int append(const Operation& operation, const std::vector<int>& inputs, int layer);

  std::shared_ptr<Runtime> runtime_;
  int vocabulary_ = kMaxWidth, context_, given_ = 0;
  std::vector<Node> nodes_;
  std::vector<LayerShape> layers_;
  std::vector<Buffer> buffers_, scratch_;
};

// Runs one operation by itself over a text. Each input is dense, with a row for each token.
// Cross-attention reads what `recalling` recalls.
Program::Result evaluate(const std::shared_ptr<Runtime>& runtime, const Operation& operation,
                         const std::vector<int>& tokens, const std::vector<const float*>& inputs,
                         const Cache* recalling = nullptr);

}  // namespace foredraft
