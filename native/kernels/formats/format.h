// What a weight format is made of. It is a struct of static members, written once over the vector
// type, in a file that ends with REGISTER_FORMAT and is listed in table.h.
//
//   kName              In lower case, the `dtype` of a checkpoint's tensors in this format.
//   kArithmetic        What its product multiplies.
//   kBlock             The inputs of a block.
//   Inputs             One block of one token, as its product reads it.
//   panel_bytes(blocks)
//   widen(panel, first_block, end_block, wide)
//   prepare(x, channel_scales, first_input, Inputs&), where x is a block as vectors
//   add_products(product, sums), in an order that depends only on the inputs' positions
//
// `add_tiles` serves as add_products for a format that has these too:
//
//   kChunkBlocks       How many blocks take about kChunkBytes of a panel.
//   kBlockPrefetches   How often a tile calls `prefetch_line` for a block.
//   multiply_tile<Tokens, Panels>(tile), which adds to `tile.sums`
//
// It is filled either from a checkpoint, by `kStored` and `pack`, or at load, by `quantize`.
// FormatKernels in kernels.h describes those two.
#pragma once

#include "../matmul.h"

namespace foredraft {
namespace {

// The members that a format may leave out.
struct FormatDefaults {
  static constexpr StoredBlock kStored{0, 0};
  static constexpr std::nullptr_t pack = nullptr, quantize = nullptr;
  // From this many tiles on (0: never), a chunk is widened once and multiplied as `Wide`.
  static constexpr int kWideningTiles = 0;
  // What takes its place in the extended kernel sets (table.h): the same layout, with other
  // kernels.
  using Extended = void;
  using WithAmx = void;
  // Undoes, in one widened block of a row, what `quantize` did before it rounded.
  static void restore(float* /* row */, const float* /* channel_scales */, int /* first_input */) {}
};

template <class F>
void widen_panel(const char* panel, int blocks, float* wide) {
  F::widen(panel, 0, blocks, wide);
}

template <class F>
void read_row(const char* panel, int lane, const float* channel_scales, int blocks, float* out) {
  for (int block = 0; block < blocks; ++block, out += F::kBlock) {
    alignas(64) float wide[F::kBlock * kLanes];
    F::widen(panel, block, block + 1, wide);
    for (int k = 0; k < F::kBlock; ++k) out[k] = wide[k * kLanes + lane];
    F::restore(out, channel_scales, block * F::kBlock);
  }
}

template <class F>
void prepare(const float* x, int width, const float* channel_scales, int token, int tokens,
             void* inputs) {
  auto* out = static_cast<typename F::Inputs*>(inputs) + token;
  for (int k = 0; k < width; k += F::kBlock, out += tokens) {
    F32 block[F::kBlock / kWidth];
    if (width - k >= F::kBlock) {
      UNROLL for (int i = 0; i < F::kBlock / kWidth; ++i) block[i] = load(x + k + i * kWidth);
    } else {
      float padded[F::kBlock] = {};
      std::memcpy(padded, x + k, (width - k) * sizeof(float));
      UNROLL for (int i = 0; i < F::kBlock / kWidth; ++i) block[i] = load(padded + i * kWidth);
    }
    F::prepare(block, channel_scales, k, *out);
  }
}

template <class F>
void multiply(const Product& product) {
  multiply_with(F::add_products, product);
}

template <class F>
constexpr FormatKernels kernels_of() {
  static_assert(F::kBlock % kLanes == 0, "a block is whole vectors");
  static_assert(kPadding % F::kBlock == 0 || F::kBlock == F::kStored.inputs,
                "the whole blocks of a row must fit in activations of its width");
  return {
      {F::kName, F::kArithmetic, F::kStored, F::kBlock, sizeof(typename F::Inputs), F::panel_bytes},
      F::pack,
      F::quantize,
      widen_panel<F>,
      read_row<F>,
      prepare<F>,
      multiply<F>};
}

// Formats are numbered in the order in which they are registered.
template <int Index>
struct Registration;
template <int Index>
using Registered = typename Registration<Index>::Format;
constexpr int kFirstRegistration = __COUNTER__ + 1;

#define REGISTER_FORMAT(F)                                \
  template <>                                             \
  struct Registration<__COUNTER__ - kFirstRegistration> { \
    using Format = F;                                     \
  }

}  // namespace
}  // namespace foredraft
