// The product of GGUF's types and of int5, a chunk of 256 inputs of two panels at a time.
//
// A chunk's scales are decoded once for all tokens. So are its levels if there are many tokens;
// otherwise each tile reads them straight from the panel. Integer sums are exact, so both ways give
// the same bits. Beside the members of any format, F has:
//
//   - kRun: the inputs of one integer sum, which are a block of 32 or half of one.
//   - kOffset: what is added to each level. Unless it is 0, sums begin at `start` to cancel it.
//   - Scales and decode(stored, blocks, column, Scales&): the scales of a chunk.
//   - levels(stored, block, lane, i): those of a block's inputs 4i to 4i + 3, a byte each.
//   - start(inputs, block, run): where a sum begins.
//   - add_block(inputs, scales, block, column, earlier, sums, totals): scales a block's sums.
//   - finish(inputs, scales, column, totals, out): adds the totals to `out`.
#pragma once

#include "../i8mm.h"
#include "format.h"

namespace foredraft {
namespace {

constexpr int kInputBlock = 32;  // Inputs that are rounded with one scale.
constexpr int kSteps = kInputBlock / 4, kChunkInputs = 256,
              kInputBlocks = kChunkInputs / kInputBlock;

// Rounds a block of inputs to bytes and returns their scale, or NaN if one is not finite.
INLINE float round_block(F32 (&x)[kInputBlock / kWidth], int8_t* out) {
  F32 not_finite = {};
  UNROLL for (int i = 0; i < kInputBlock / kWidth; ++i) not_finite += x[i] * 0.0f;
  return round_to_bytes(x, any(not_finite != 0.0f) ? __builtin_nanf("") : 0, out);
}

// Where a tile finds the levels. `paired` ones are unpacked as ARM's i8mm takes them.
enum class Source { stored, unpacked, paired };

struct alignas(kLine) UnpackedLevels {
  uint32_t words[kInputBlocks][kSteps][kSumsStride];
};

// A chunk, and the tokens that the next tile takes.
template <class F>
struct Chunk {
  const char* panels[2];
  int blocks;  // Of 32 inputs.
  const typename F::Scales* scales;
  const UnpackedLevels* unpacked;
  const typename F::Inputs* inputs;
  int all_tokens;
  float* sums;
  size_t ahead, step;  // What to prefetch next, in bytes from `panels`.
};

// The portable dot product is long, so there the steps of a block stay a loop.
#ifdef FOREDRAFT_PORTABLE
#define UNROLL_STEPS NO_UNROLL
#else
#define UNROLL_STEPS UNROLL
#endif

// The most tokens of a tile, which the registers decide.
constexpr int tile_tokens([[maybe_unused]] Arithmetic arithmetic) {
#if defined(SIMD_AVX512)
  return 6;
#elif defined(SIMD_AVX2)
  return arithmetic == Arithmetic::nibbles ? 5 : 4;
#elif defined(SIMD_NEON)
  return 4;
#else
  return 2;
#endif
}

// Both panels at once where the registers allow.
constexpr int tile_vectors(int tokens) {
  return tokens * kParts <= 4 ? 2 * kParts : most(kParts, 2);
}

// From this many whole tiles on, unpacking the levels saves time.
constexpr int unpacking_tiles(Source source) { return source == Source::paired ? 2 : 3; }

// How often a tile prefetches from both panels, for one block of one run of its columns.
template <class F>
constexpr int block_prefetches(int tokens, Source source) {
  const int lines = F::panel_bytes(kChunkInputs / F::kBlock) / kLine;
  const int tiles = source == Source::stored ? 1 : unpacking_tiles(source);
  return divide_up(lines * tile_vectors(tokens), kInputBlocks * 2 * kParts * tiles);
}

template <class F>
constexpr int tile_prefetches(int tokens, Source source) {
  return block_prefetches<F>(tokens, source) * kInputBlocks * 2 * kParts / tile_vectors(tokens);
}

template <int T, int V>
INLINE void add_totals(const F32 (&totals)[T][V], float* out) {
  UNROLL for (int i = 0; i < T * V; ++i) {
    float* sum = out + i / V * kSumsStride + i % V * kWidth;
    store(sum, load(sum) + totals[i / V][i % V]);
  }
}

template <class F, Source To>
NOINLINE void unpack(const char* stored, int blocks, int column, UnpackedLevels& out) {
  NO_UNROLL for (int block = 0; block < blocks; ++block) {
    NO_UNROLL for (int lane = 0; lane < kLanes; lane += kWidth) {
      I32 levels[kSteps];
      UNROLL_STEPS for (int i = 0; i < kSteps; ++i) levels[i] = F::levels(stored, block, lane, i);
      if constexpr (To == Source::paired) pair_rows(levels);
      UNROLL for (int i = 0; i < kSteps; ++i) store(out.words[block][i] + column + lane, levels[i]);
    }
  }
}

template <class F, int T, Source From>
NOINLINE FLATTEN void multiply_chunk(Chunk<F>& chunk) {
  constexpr Arithmetic A = F::kArithmetic;
  constexpr int V = tile_vectors(T), kRuns = kInputBlock / F::kRun, kRunSteps = F::kRun / 4;
  constexpr int kPrefetches = block_prefetches<F>(T, From);
  constexpr bool kFewRegisters = 3 * T * V > kAccumulators;
  constexpr unsigned kShared = F::kBlock / kInputBlock;  // Blocks that one `Inputs` covers.
  constexpr bool kWhole = kShared == kInputBlocks;
  // Copies, which `reload` leaves in registers.
  const int blocks = kWhole ? kInputBlocks : chunk.blocks;
  const char *const left = chunk.panels[0], *const right = chunk.panels[1];
  const typename F::Scales& scales = *chunk.scales;
  const typename F::Inputs* const first_inputs = chunk.inputs;
  const UnpackedLevels& unpacked = *chunk.unpacked;
  const size_t step = chunk.step, stride = kWhole ? 0 : chunk.all_tokens;
  size_t ahead = chunk.ahead;
  NO_UNROLL for (int column = 0; column < kSumsStride; column += V * kWidth) {
    if constexpr (V < 2 * kParts) asm("" : "+r"(column));  // Or GCC unrolls it all the same.
    const char* const stored = chunk.panels[column / kLanes];
    F32 totals[T][V];
    UNROLL for (int i = 0; i < T * V; ++i) totals[i / V][i % V] = F32{};
    I32 earlier[T][V];  // The sums of a block's first run, if it has two.
    if constexpr (kFewRegisters) keep_in_memory(totals);
    if constexpr (kFewRegisters && kRuns == 2) keep_in_memory(earlier);
    NO_UNROLL for (int block = 0; block < blocks; ++block) {
      const typename F::Inputs* const x = first_inputs + block / kShared * stride;
      const auto values = [&](int t) {
        return x[t].values + (kWhole ? block : block % kShared) * kInputBlock;
      };
      const auto levels = [&](int i, int v) {
        if constexpr (From == Source::stored) {
          return F::levels(v < kParts ? stored : right, block, v % kParts * kWidth, i);
        } else {
          return load<I32>(unpacked.words[block][i] + column + v * kWidth);
        }
      };
      const auto begin_step = [&](int i) {
        if constexpr (kFewRegisters) reload();
        UNROLL for (int n = 0; n < kPrefetches; ++n) {
          if (n * kSteps / kPrefetches != i) continue;
          prefetch(uintptr_t(left) + ahead);
          prefetch(uintptr_t(right) + ahead);
          ahead += step;
        }
      };
      I32 sums[T][V];
      UNROLL for (int run = 0; run < kRuns; ++run) {
        const int first = run * kRunSteps, end = first + kRunSteps;
        const auto start = [&](int t) { return F::kOffset ? F::start(x[t], block, run) : 0; };
        if constexpr (From == Source::paired) {
          sum_paired<kRunSteps>(sums, first, start, values, levels, begin_step);
        } else {
          UNROLL for (int i = 0; i < T * V; ++i) sums[i / V][i % V] = splat(start(i / V));
          UNROLL_STEPS for (int i = first; i < end; ++i) {
            begin_step(i);
            each_product<T, V>([&](int t) { return splat(load<int32_t>(values(t) + 4 * i)); },
                               [&](int v) { return levels(i, v); },
                               [&](int t, int v, I32 inputs, I32 weights) {
                                 sums[t][v] =
                                     dot<A>(sums[t][v], weights, inputs, !F::kOffset && i == first);
                               });
          }
        }
        if (run + 1 == kRuns) break;
        UNROLL for (int i = 0; i < T * V; ++i) earlier[i / V][i % V] = sums[i / V][i % V];
      }
      if constexpr (kFewRegisters) reload();
      F::add_block(x, scales, block, column, earlier, sums, totals);
    }
    F::finish(chunk.inputs, scales, column, totals, chunk.sums);
  }
  chunk.ahead = ahead;
  chunk.inputs += T;
  chunk.sums += T * kSumsStride;
}

template <class F, Source Unpacked = Source::unpacked>
void add_chunks(const Product& product, float* sums) {
  constexpr int T = tile_tokens(F::kArithmetic), kPerChunk = kChunkInputs / F::kBlock;
  constexpr size_t kBytes = F::panel_bytes(kPerChunk);
  const int tokens = product.tokens,
            whole = tokens / T >= unpacking_tiles(Unpacked) ? tokens / T : 0;
  const int rest = tokens - whole * T, tiles = divide_up(rest, T);
  // The tiles take turns at prefetching a later chunk, so the memory bus is never idle.
  int counts[unpacking_tiles(Unpacked)], turns = whole * tile_prefetches<F>(T, Unpacked);
  for (int tile = 0; tile < tiles; ++tile) {
    counts[tile] = (rest + tile) / tiles;
    turns += tile_prefetches<F>(counts[tile], Source::stored);
  }
  const size_t step = divide_up(kBytes, turns);
  typename F::Scales scales;
  UnpackedLevels unpacked;
  size_t at = 0;
  for (int block = 0; block < product.blocks; block += kPerChunk, at += kBytes) {
    Chunk<F> chunk{{product.panels[0] + at, product.panels[1] + at},
                   least(kPerChunk, product.blocks - block) * F::kBlock / kInputBlock,
                   &scales,
                   &unpacked,
                   static_cast<const typename F::Inputs*>(product.inputs) + size_t(block) * tokens,
                   tokens,
                   sums,
                   kPrefetchBytes,
                   step};
    for (int p = 0; p < 2; ++p) {
      F::decode(chunk.panels[p], chunk.blocks, p * kLanes, scales);
      if (whole) unpack<F, Unpacked>(chunk.panels[p], chunk.blocks, p * kLanes, unpacked);
    }
    for (int tile = 0; tile < whole; ++tile) multiply_chunk<F, T, Unpacked>(chunk);
    for (int tile = 0; tile < tiles; ++tile) {
      with_constant<T>(counts[tile], [&](auto n) {
        multiply_chunk<F, decltype(n)::value, Source::stored>(chunk);
      });
    }
  }
}

// F in the extended kernel set, if that has anything for it.
#ifdef DOT_I8MM
template <class F>
struct ExtendedChunks : F {
  static void add_products(const Product& product, float* sums) {
    add_chunks<F, Source::paired>(product, sums);
  }
};
#else
template <class F>
using ExtendedChunks = void;
#endif

}  // namespace
}  // namespace foredraft
