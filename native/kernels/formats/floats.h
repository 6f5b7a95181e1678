// float32, float16 and bfloat16. Inputs and sums are float32.
#pragma once

#include "format.h"

namespace foredraft {
namespace {

enum class FloatType { f32, f16, bf16 };
constexpr const char* kFloatNames[] = {"f32", "f16", "bf16"};

// Turns up to 16 rows into columns of words. A last, partial word is completed with zeros.
template <size_t WordBytes>
void interleave(const char* rows, int count, size_t row_bytes, char* panel) {
  const size_t words = row_bytes / WordBytes;
  for (size_t first = 0; first < words; first += 64) {
    const size_t end = least(first + 64, words);
    for (int lane = 0; lane < count; ++lane) {
      const char* row = rows + lane * row_bytes;
      for (size_t i = first; i < end; ++i) {
        std::memcpy(panel + (i * kLanes + lane) * WordBytes, row + i * WordBytes, WordBytes);
      }
    }
  }
  for (int lane = 0; lane < count && row_bytes % WordBytes; ++lane) {
    std::memcpy(panel + (words * kLanes + lane) * WordBytes,
                rows + lane * row_bytes + words * WordBytes, row_bytes % WordBytes);
  }
}

// A panel is [input][lane], or for bfloat16 [input / 2][lane][2].
template <FloatType Type>
struct Floats : FormatDefaults {
  static constexpr FloatType kType = Type;
  static constexpr const char* kName = kFloatNames[int(Type)];
  static constexpr Arithmetic kArithmetic = Arithmetic::floats;
  static constexpr StoredBlock kStored{1, Type == FloatType::f32 ? 4 : 2};
  static constexpr int kBlock = 64, kPairBytes = 2 * kLanes * kStored.bytes;
  static constexpr size_t kBlockBytes = kBlock / 2 * kPairBytes;
  static constexpr int kChunkBlocks = kChunkBytes / kBlockBytes;
  static constexpr int kBlockPrefetches = kBlockBytes / kLine;
  // With 16 registers, a tile spends a quarter of its time on widening 16-bit weights.
  static constexpr int kWideningTiles = Type != FloatType::f32 && kAccumulators <= 12 ? 3 : 0;
  using Wide = Floats<FloatType::f32>;

  struct Inputs {
    float values[kBlock];
  };

  static constexpr size_t panel_bytes(int blocks) { return blocks * kBlockBytes; }

  static void pack(const char* rows, int count, int inputs, char* panel) {
    interleave<Type == FloatType::f16 ? 2 : 4>(rows, count, size_t(inputs) * kStored.bytes, panel);
  }

  // One vector of the weights for input `k` of a pair.
  static INLINE F32 load_weights(const char* pair, int k, int part) {
    if constexpr (Type == FloatType::f32) {
      return load(pair + (k * kLanes + part * kWidth) * 4);
    } else if constexpr (Type == FloatType::f16) {
      return load_f16(pair + (k * kLanes + part * kWidth) * 2);
    } else {
      const U32 both = load<U32>(pair + part * kWidth * 4);
      return k ? high_bf16(both) : low_bf16(both);
    }
  }

  static void widen(const char* panel, int first, int end, float* wide) {
    const char* pair = panel + panel_bytes(first);
    for (int i = 0; i < (end - first) * kBlock / 2; ++i, pair += kPairBytes, wide += 2 * kLanes) {
      UNROLL for (int v = 0; v < 2 * kParts; ++v) {
        store(wide + v * kWidth, load_weights(pair, v / kParts, v % kParts));
      }
    }
  }

  static INLINE void prepare(F32 (&x)[kBlock / kWidth], const float*, int, Inputs& out) {
    UNROLL for (int i = 0; i < kBlock / kWidth; ++i) store(out.values + i * kWidth, x[i]);
  }

  static void add_products(const Product& product, float* sums) {
    add_tiles<Floats>(product, sums);
  }

  template <int T, int P>
  static NOINLINE void multiply_tile(const Tile& given) {
    constexpr int V = P * kParts;
    const Tile tile = given;
    size_t ahead = tile.prefetch_from;
    F32 sums[T][V];
    UNROLL for (int i = 0; i < T * V; ++i) sums[i / V][i % V] = F32{};
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      const float* x = reinterpret_cast<const float*>(inputs_of<Inputs>(tile, block));
      const size_t end = panel_bytes(block + 1);
      for (size_t at = end - kBlockBytes; at != end; at += kPairBytes, x += 2) {
        UNROLL for (int line = 0; line < kPairBytes / kLine; ++line) prefetch_line<P>(tile, ahead);
        UNROLL for (int k = 0; k < 2; ++k) {
          F32 weights[V];
          UNROLL for (int v = 0; v < V; ++v) {
            weights[v] = load_weights(tile.panels[v / kParts] + at, k, v % kParts);
          }
          UNROLL for (int t = 0; t < T; ++t) {
            const F32 input = splat(x[t * kBlock + k]);
            UNROLL for (int v = 0; v < V; ++v) accumulate(sums[t][v], weights[v], input);
          }
          // With 16 registers there is no room to keep a loaded pair for its second half.
          if constexpr (kAccumulators <= 12) reload();
        }
      }
    }
    UNROLL for (int t = 0; t < T; ++t) {
      UNROLL for (int v = 0; v < V; ++v) {
        float* total = tile.sums + t * kSumsStride + v * kWidth;
        store(total, load(total) + sums[t][v]);
      }
    }
  }
};

REGISTER_FORMAT(Floats<FloatType::f32>);
REGISTER_FORMAT(Floats<FloatType::f16>);
REGISTER_FORMAT(Floats<FloatType::bf16>);

}  // namespace
}  // namespace foredraft
