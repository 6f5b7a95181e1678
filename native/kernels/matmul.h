// Matrix products that read the weights once, however many rows there are.
#pragma once

#include "dot.h"
#include "simd.h"

namespace foredraft {
namespace {

constexpr int kPrefetchBytes = 4096;
// Bytes of each panel that all the row tiles work through while they sit in the nearest cache.
// Floats are summed a chunk at a time, which also keeps the rounding error small.
constexpr int kChunkBytes = 8192;
constexpr int kSumsStride = 2 * kLanes;

// Some blocks of one or two panels, against some rows.
struct Tile {
  const char* panels[2];
  int first_block, end_block;
  const void* inputs;  // At the tile's first row, in block 0.
  int all_rows;
  float* sums;  // [row][kSumsStride]
  // Tiles that share a chunk take turns at prefetching the next, so memory never rests.
  size_t prefetch_from, prefetch_step;
};

// One vector of a float panel's weights for input `k` of a block.
template <Format F>
INLINE F32 load_weights(const char* block, int k, int part) {
  if constexpr (F == Format::f32) {
    return load(block + (k * kLanes + part * kWidth) * 4);
  } else if constexpr (F == Format::f16) {
    return load_f16(block + (k * kLanes + part * kWidth) * 2);
  } else {
    const U32 pair = load<U32>(block + (k / 2 * kLanes + part * kWidth) * 4);
    return k % 2 ? high_bf16(pair) : low_bf16(pair);
  }
}

template <Format F>
INLINE F32 load_scales(const char* panel, int block, int part) {
  const U32 pair = load<U32>(panel + scales_offset(F, block) + part * kWidth * 4);
  return high_bf16(pair << (block % 2 ? 0 : 16));
}

template <int P>
INLINE void prefetch_line(const Tile& tile, size_t& offset) {
  UNROLL for (int p = 0; p < P; ++p) prefetch(reinterpret_cast<uintptr_t>(tile.panels[p]) + offset);
  offset += tile.prefetch_step;
}

template <Format F, int R, int P>
NOINLINE void float_tile(const Tile& given) {
  constexpr int V = P * kParts, kPairBytes = block_bytes(F) / (kBlock / 2);
  const Tile tile = given;
  size_t ahead = tile.prefetch_from;
  F32 sums[R][V];
  UNROLL for (int i = 0; i < R * V; ++i) sums[i / V][i % V] = F32{};
  for (int block = tile.first_block; block < tile.end_block; ++block) {
    const float* x =
        static_cast<const float*>(tile.inputs) + size_t(block) * tile.all_rows * kBlock;
    const size_t begin = block_offset(F, block);
    for (size_t at = begin; at < begin + block_bytes(F); at += kPairBytes, x += 2) {
      UNROLL for (int line = 0; line < kPairBytes / kLine; ++line) prefetch_line<P>(tile, ahead);
      UNROLL for (int k = 0; k < 2; ++k) {
        F32 weights[V];
        UNROLL for (int v = 0; v < V; ++v) {
          weights[v] = load_weights<F>(tile.panels[v / kParts] + at, k, v % kParts);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          const F32 input = splat(x[r * kBlock + k]);
          UNROLL for (int v = 0; v < V; ++v) accumulate(sums[r][v], weights[v], input);
        }
        // With 16 registers there is no room to keep a loaded pair for its second half.
        if constexpr (kAccumulators <= 12) reload();
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < V; ++v) {
      float* total = tile.sums + r * kSumsStride + v * kWidth;
      store(total, load(total) + sums[r][v]);
    }
  }
}

template <Format F, int R, int P>
NOINLINE void integer_tile(const Tile& given) {
  constexpr int V = P * kParts, kHalves = F == Format::int4 ? 2 : 1;
  const Tile tile = given;
  size_t ahead = tile.prefetch_from;
  for (int block = tile.first_block; block < tile.end_block; ++block) {
    const auto* x =
        static_cast<const QuantizedInputs*>(tile.inputs) + size_t(block) * tile.all_rows;
    I32 sums[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = splat(x[r].start);
    }
    prefetch_line<P>(tile, ahead);
    size_t at = block_offset(F, block);
    _Pragma("GCC unroll 1") for (int k = 0; k < kBlock; k += 4 * kHalves, at += kLine) {
      prefetch_line<P>(tile, ahead);
      UNROLL for (int half = 0; half < kHalves; ++half) {
        I32 weights[V];
        UNROLL for (int v = 0; v < V; ++v) {
          const U32 bytes = load<U32>(tile.panels[v / kParts] + at + v % kParts * kWidth * 4);
          weights[v] = (I32)(F == Format::int4 ? bytes >> 4 * half & 0x0f0f0f0fu : bytes);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          const I32 inputs = splat(load<int32_t>(x[r].values + k + 4 * half));
          UNROLL for (int v = 0; v < V; ++v) sums[r][v] = dot<F>(sums[r][v], weights[v], inputs);
        }
        if constexpr (kAccumulators <= 12) reload();
      }
    }
    reload();  // The totals stay in memory: the integer sums need the registers.
    F32 scales[V];
    UNROLL for (int v = 0; v < V; ++v) scales[v] =
        load_scales<F>(tile.panels[v / kParts], block, v % kParts);
    UNROLL for (int r = 0; r < R; ++r) {
      const F32 input_scale = splat(x[r].scale);
      UNROLL for (int v = 0; v < V; ++v) {
        float* total = tile.sums + r * kSumsStride + v * kWidth;
        store(total,
              fma(to_float(dot_finish<F>(sums[r][v])) * scales[v], input_scale, load(total)));
      }
    }
  }
}

template <Format F>
constexpr int kRoom = is_quantized(F) ? dot_accumulators(F) : kAccumulators;

// Both panels at once where the registers allow, and otherwise one after the other.
template <Format F, int R>
void run_tile(Tile tile) {
  constexpr int P = R * 2 * kParts <= kRoom<F> ? 2 : 1;
  for (int done = 0; done < 2; done += P) {
    if constexpr (is_quantized(F)) {
      integer_tile<F, R, P>(tile);
    } else {
      float_tile<F, R, P>(tile);
    }
    tile.panels[0] = tile.panels[1];
    tile.sums += kLanes;
  }
}

// A tile of few rows spends a quarter of its time on widening 16-bit weights. From this many tiles
// on, they are widened once for all.
template <Format F>
constexpr int kWideningTiles = bits_of(F) == 16 && kAccumulators <= 12 ? 3 : 0;

template <Format F>
void widen(const char* from, int blocks, float* to) {
  for (int pair = 0; pair < blocks * kBlock / 2; ++pair, from += kLine, to += 2 * kLanes) {
    UNROLL for (int v = 0; v < 2 * kParts; ++v) {
      store(to + v * kWidth, load_weights<F>(from, v / kParts, v % kParts));
    }
  }
}

template <Format F>
void multiply_as(const Product& product) {
  constexpr int kTileRows = kRoom<F> / most(kParts, 2);
  constexpr int kChunkBlocks = kChunkBytes / block_bytes(F);
  constexpr size_t kChunk = panel_bytes(F, kChunkBlocks);
  constexpr int kPrefetches = kChunkBlocks * (block_bytes(F) / kLine + is_quantized(F));
  constexpr size_t kRowBytes = is_quantized(F) ? sizeof(QuantizedInputs) : kBlock * sizeof(float);

  const int rows = product.rows, tiles = divide_up(rows, kTileRows);
  const int short_tile = rows / tiles, long_tiles = rows % tiles;
  const size_t share = kChunk / tiles, step = divide_up(kChunk, tiles * kPrefetches);
  alignas(64) float sums[kMaxRows * kSumsStride];
  std::memset(sums, 0, rows * kSumsStride * sizeof(float));

  for (int block = 0; block < product.blocks; block += kChunkBlocks) {
    const int end = least(block + kChunkBlocks, product.blocks);
    const size_t turn = end - block == kChunkBlocks ? share : panel_bytes(F, end - block) / tiles;
    const auto each_tile = [&](Tile tile, auto run) {
      for (int t = 0; t < tiles; ++t, tile.prefetch_from += turn) {
        const int count = short_tile + (t < long_tiles);
        with_constant<kTileRows>(count, [&](auto r) { run(r, tile); });
        tile.inputs = static_cast<const char*>(tile.inputs) + count * kRowBytes;
        tile.sums += count * kSumsStride;
      }
    };
    const size_t ahead = panel_bytes(F, block) + kChunk - share + kPrefetchBytes;
    if constexpr (kWideningTiles<F> > 0) {
      if (tiles >= kWideningTiles<F>) {
        alignas(64) float wide[kChunkBlocks * kBlock * kLanes];
        const char* const panel = reinterpret_cast<const char*>(wide);
        const char* inputs = static_cast<const char*>(product.inputs) + block * kRowBytes * rows;
        for (int p = 0; p < 2; ++p) {
          widen<F>(product.panels[p] + block_offset(F, block), end - block, wide);
          const size_t stored = uintptr_t(product.panels[p]) - uintptr_t(panel);
          each_tile({{panel},
                     0,
                     end - block,
                     inputs,
                     rows,
                     sums + p * kLanes,
                     stored + ahead,
                     (step + 1) / 2},
                    [](auto r, const Tile& tile) {
                      float_tile<Format::f32, decltype(r)::value, 1>(tile);
                    });
        }
        continue;
      }
    }
    each_tile({{product.panels[0], product.panels[1]},
               block,
               end,
               product.inputs,
               rows,
               sums,
               ahead,
               step},
              [](auto r, const Tile& tile) { run_tile<F, decltype(r)::value>(tile); });
  }

  for (int row = 0; row < rows; ++row) {
    UNROLL for (int v = 0; v < 2 * kParts; ++v) {
      const int p = v / kParts, lane = v % kParts * kWidth;
      const size_t at = row * product.stride + lane;
      F32 y = load(sums + row * kSumsStride + v * kWidth);
      if (product.bias[p]) y += load(product.bias[p] + lane);
      if (product.residual[p]) y += load(product.residual[p] + at);
      store(product.out[p] + at, y);
    }
  }
}

// Calls body(Constant<format>).
template <class Body>
INLINE void with_format(Format format, Body body) {
  with_constant<5>(int(format) + 1, [&](auto n) { body(Constant<decltype(n)::value - 1>{}); });
}

void multiply(const Product& product) {
  with_format(product.format, [&](auto f) { multiply_as<Format(decltype(f)::value)>(product); });
}

}  // namespace
}  // namespace foredraft
