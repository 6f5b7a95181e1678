// The table of kernels, and the memory layouts that they share with the rest of the core.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foredraft {

enum class Format { f32, f16, bf16, int8, int4 };
enum class Activation { silu, gelu, gelu_tanh, relu };

// A matrix is stored as panels of 16 outputs, one to a vector lane, so that each output is summed
// in input order however many rows share the pass. Inputs are padded to blocks of 64.
//
//   f32, f16   [input][lane]
//   bf16       [input / 2][lane][2]
//   int8       for each two blocks, scales as bf16 [lane][2], then [input / 4][lane][4]
//   int4       the same, with inputs 8n + i and 8n + 4 + i in the low and high half of a byte
constexpr int kLanes = 16;
constexpr int kBlock = 64;
constexpr int kLine = 64;  // Bytes.

// The most rows that one call of `multiply` takes.
constexpr int kMaxRows = 132;

// A cache page holds, for each layer and head, keys as [slot / 16][dim][slot % 16] and then values
// as [slot][dim, padded to 16].
constexpr int kPageSlots = 64;

namespace {  // Internal linkage, for the reason given in simd.h.

constexpr int divide_up(int n, int unit) { return (n + unit - 1) / unit; }
constexpr int round_up(int n, int unit) { return divide_up(n, unit) * unit; }
constexpr bool is_quantized(Format format) { return format >= Format::int8; }

constexpr int bits_of(Format format) {
  constexpr int kBits[] = {32, 16, 16, 8, 4};
  return kBits[static_cast<int>(format)];
}

constexpr size_t block_bytes(Format format) { return kLanes * kBlock * bits_of(format) / 8; }

constexpr size_t panel_bytes(Format format, int blocks) {
  return blocks * block_bytes(format) + (is_quantized(format) ? divide_up(blocks, 2) * kLine : 0);
}

constexpr size_t scales_offset(Format format, int block) { return panel_bytes(format, block & ~1); }

constexpr size_t block_offset(Format format, int block) {
  return panel_bytes(format, block + 1) - block_bytes(format);
}

}  // namespace

// 64 inputs of one row, as a quantized matrix takes them. A float matrix takes 64 floats.
struct QuantizedInputs {
  int8_t values[kBlock];
  float scale;
  int32_t start;  // Where the integer sum starts, to cancel the offset in the stored weights.
};

// Two panels times some rows.
struct Product {
  Format format;
  const char* panels[2];
  int blocks;
  const void* inputs;  // [block][row], from `prepare`.
  int rows;
  float* out[2];
  const float* bias[2];      // Or null.
  const float* residual[2];  // Or null.
  size_t stride;             // Of `out` and `residual`, in floats.
};

// One head of one layer of a cache.
struct Head {
  Format format;
  char* const* pages;
  size_t keys, values;  // Byte offsets into each page.
  int dim;
};

// How a query and a key make a score.
struct Scoring {
  float scale;
  float cap;    // The bound of a soft cap, or 0.
  int rotated;  // The leading dimensions that angles turn.
  int reach;    // Of a query's bias, in both directions.
};

// A query's text is in the first `run` slots and then in those of its branch. It sees the positions
// from `first` on.
struct Query {
  const float* vector;
  const float* angles;  // Cosines and then sines, or null.
  float* out;
  int first, run;
  const int* branch;
  int branch_length;
  int position;
  const float* bias;  // For a key at the same position, amid those for the others. Or null.
};

namespace {

constexpr size_t attention_scratch_floats(int queries, int slots, int dim) {
  return size_t(queries) * (round_up(slots, kPageSlots) + kLanes + 2 * round_up(dim, kLanes) + 1);
}

}  // namespace

struct Kernels {
  const char* name;

  // `emphasis` has a factor for each input of a quantized matrix, padded to whole blocks.
  void (*quantize)(Format from, const char* source, const float* emphasis, Format to, char* panel,
                   int blocks);
  // Writes whole blocks.
  void (*read_row)(Format format, const char* panel, int lane, const float* emphasis, int blocks,
                   float* out);
  void (*prepare)(Format format, const float* x, int width, const float* emphasis, int row,
                  int rows, void* inputs);
  void (*multiply)(const Product& product);

  // `key` is rotated in place.
  void (*remember)(const Head& head, int slot, float* key, const float* value, const float* angles,
                   int rotated);
  void (*attend)(const Head& head, const Query* queries, int count, int slots, Scoring scoring,
                 float* scratch);

  void (*normalize)(const float* x, int width, bool centre, float epsilon, const float* weight,
                    const float* bias, float* out);
  void (*activate)(Activation kind, const float* x, const float* factor, int width, float* out);
  // cap * tanh(x * scale / cap)
  void (*soft_cap)(const float* x, int width, float scale, float cap, float* out);
  // The `k` likeliest tokens under softmax(logits), likeliest first.
  void (*top_k)(const float* logits, int width, int k, int32_t* tokens, float* probabilities);

  // The two limits of a pass, for the roofline. Each returns a value that depends on its work.
  float (*stream)(const char* data, size_t bytes, int streams, int prefetch_distance);
  float (*churn)(Format format, int64_t multiply_adds);
};

}  // namespace foredraft
