// Matrix products that read the weights once, however many tokens there are.
#pragma once

#include "dot.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kPrefetchBytes = 4096;
// Bytes of each panel that all the tiles work through while they sit in the L1 cache.
// Floats are summed a chunk at a time, which also keeps the rounding error small.
constexpr int kChunkBytes = 8192;
constexpr int kSumsStride = 2 * kLanes;

// Some blocks of one or two panels, against some tokens.
struct Tile {
  const char* panels[2];
  int first_block, end_block;
  const void* inputs;  // At the tile's first token, in block 0.
  int all_tokens;
  float* sums;  // [token][kSumsStride]
  // Tiles that share a chunk take turns at prefetching the next, so the memory bus is never idle.
  size_t prefetch_from, prefetch_step;
};

// A tile's prepared inputs for one block, by token.
template <class Inputs>
INLINE const Inputs* inputs_of(const Tile& tile, int block) {
  return static_cast<const Inputs*>(tile.inputs) + size_t(block) * tile.all_tokens;
}

template <int P>
INLINE void prefetch_line(const Tile& tile, size_t& offset) {
  UNROLL for (int p = 0; p < P; ++p) prefetch(reinterpret_cast<uintptr_t>(tile.panels[p]) + offset);
  offset += tile.prefetch_step;
}

// Calls add(t, v, input(t), weight(v)) for a whole tile, with the shorter side held in registers.
template <int T, int V, class Input, class Weight, class Add>
INLINE void each_product(Input input, Weight weight, Add add) {
  if constexpr (T < V) {
    decltype(input(0)) inputs[T];
    UNROLL for (int t = 0; t < T; ++t) inputs[t] = input(t);
    UNROLL for (int v = 0; v < V; ++v) {
      const auto weights = weight(v);
      UNROLL for (int t = 0; t < T; ++t) add(t, v, inputs[t], weights);
    }
  } else {
    decltype(weight(0)) weights[V];
    UNROLL for (int v = 0; v < V; ++v) weights[v] = weight(v);
    UNROLL for (int t = 0; t < T; ++t) {
      const auto inputs = input(t);
      UNROLL for (int v = 0; v < V; ++v) add(t, v, inputs, weights[v]);
    }
  }
}

// Both panels at once where the registers allow, and otherwise one after the other.
template <class F, int T>
void run_tile(Tile tile) {
  constexpr int P = T * 2 * kParts <= accumulators(F::kArithmetic) ? 2 : 1;
  for (int done = 0; done < 2; done += P) {
    F::template multiply_tile<T, P>(tile);
    tile.panels[0] = tile.panels[1];
    tile.sums += kLanes;
  }
}

// For a format that has `multiply_tile`.
template <class F>
void add_tiles(const Product& product, float* sums) {
  constexpr int kTileTokens = accumulators(F::kArithmetic) / most(kParts, 2);
  constexpr int kChunkBlocks = F::kChunkBlocks;
  constexpr size_t kChunk = F::panel_bytes(kChunkBlocks), kInputBytes = sizeof(typename F::Inputs);
  constexpr int kPrefetches = kChunkBlocks * F::kBlockPrefetches;

  const int tokens = product.tokens, tiles = divide_up(tokens, kTileTokens);
  const int short_tile = tokens / tiles, long_tiles = tokens % tiles;
  const size_t share = kChunk / tiles, step = divide_up(kChunk, tiles * kPrefetches);

  for (int block = 0; block < product.blocks; block += kChunkBlocks) {
    const int end = least(block + kChunkBlocks, product.blocks);
    const size_t turn = end - block == kChunkBlocks ? share : F::panel_bytes(end - block) / tiles;
    const auto each_tile = [&](Tile tile, auto run) {
      for (int t = 0; t < tiles; ++t, tile.prefetch_from += turn) {
        const int count = short_tile + (t < long_tiles);
        with_constant<kTileTokens>(count, [&](auto n) { run(n, tile); });
        tile.inputs = static_cast<const char*>(tile.inputs) + count * kInputBytes;
        tile.sums += count * kSumsStride;
      }
    };
    const size_t ahead = F::panel_bytes(block) + kChunk - share + kPrefetchBytes;
    if constexpr (F::kWideningTiles > 0) {
      if (tiles >= F::kWideningTiles) {
        alignas(64) float wide[kChunkBlocks * F::kBlock * kLanes];
        const char* const panel = reinterpret_cast<const char*>(wide);
        const char* inputs =
            static_cast<const char*>(product.inputs) + block * kInputBytes * tokens;
        for (int p = 0; p < 2; ++p) {
          F::widen(product.panels[p], block, end, wide);
          const size_t stored = uintptr_t(product.panels[p]) - uintptr_t(panel);
          each_tile({{panel},
                     0,
                     end - block,
                     inputs,
                     tokens,
                     sums + p * kLanes,
                     stored + ahead,
                     (step + 1) / 2},
                    [](auto n, const Tile& tile) {
                      F::Wide::template multiply_tile<decltype(n)::value, 1>(tile);
                    });
        }
        continue;
      }
    }
    each_tile({{product.panels[0], product.panels[1]},
               block,
               end,
               product.inputs,
               tokens,
               sums,
               ahead,
               step},
              [](auto n, const Tile& tile) { run_tile<F, decltype(n)::value>(tile); });
  }
}

// `add_products` adds to sums that are [token][kSumsStride].
NOINLINE void multiply_with(void (*add_products)(const Product&, float*), const Product& product) {
  alignas(64) float sums[kMaxTokens * kSumsStride];
  std::memset(sums, 0, product.tokens * kSumsStride * sizeof(float));
  add_products(product, sums);
  for (int token = 0; token < product.tokens; ++token) {
    UNROLL for (int v = 0; v < 2 * kParts; ++v) {
      const int p = v / kParts, lane = v % kParts * kWidth;
      const size_t at = token * product.stride + lane;
      F32 y = load(sums + token * kSumsStride + v * kWidth);
      if (product.bias[p]) y += load(product.bias[p] + lane);
      if (product.residual[p]) y += load(product.residual[p] + at);
      store(product.out[p] + at, y);
    }
  }
}

}  // namespace
}  // namespace foredraft
