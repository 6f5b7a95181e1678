// Attention over a paged cache. Every sum runs in the order of positions in the text, never in
// the order of slots, so a token gets the same bits wherever its ancestors are stored.
// The softmax is split into chunks of positions, as in Flash-Decoding (Dao et al. 2023).
#pragma once

#include "rowwise.h"
#include "simd.h"

namespace foredraft {
namespace {

// Vectors across a tile. With 16 registers, the sums of many queries leave room for only one group.
constexpr int strip_width(int queries) { return kAccumulators > 12 || queries <= 2 ? 4 : kParts; }
constexpr int kTileQueries = kAccumulators / strip_width(kAccumulators);

INLINE F32 load_cached(const float* from) { return load(from); }
INLINE F32 load_cached(const uint16_t* from) { return load_f16(from); }
INLINE F32 load_cached(const int8_t* from) { return to_float(load_i8(from)); }

// `out` = or += `left` times `right`. Columns of `right` come in groups of 16.
template <class T>
struct Strip {
  const float* left;
  size_t left_stride;
  const T* right;
  size_t step_stride, group_stride;
  float* out;
  size_t out_stride;
  int steps;
  bool accumulate;
  intptr_t ahead;  // Bytes from `right` to what is read next.
};

template <int R, int V, class T>
NOINLINE void strip_tile(const Strip<T>& given) {
  const Strip<T> s = given;
  F32 sums[R][V];
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < V; ++v) {
      sums[r][v] = s.accumulate ? load(s.out + r * s.out_stride + v * kWidth) : F32{};
    }
  }
  for (int step = 0; step < s.steps; ++step) {
    F32 columns[V];
    UNROLL for (int v = 0; v < V; ++v) {
      const T* at =
          s.right + step * s.step_stride + v / kParts * s.group_stride + v % kParts * kWidth;
      if (v % kParts == 0) prefetch(reinterpret_cast<uintptr_t>(at) + s.ahead);
      columns[v] = load_cached(at);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      const F32 factor = splat(s.left[r * s.left_stride + step]);
      UNROLL for (int v = 0; v < V; ++v) accumulate(sums[r][v], columns[v], factor);
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < V; ++v) store(s.out + r * s.out_stride + v * kWidth, sums[r][v]);
  }
}

template <class T>
void multiply_strip(Strip<T> s, int rows, int groups) {
  with_constant<kTileQueries>(rows, [&](auto r) {
    constexpr int R = decltype(r)::value, kGroups = strip_width(R) / kParts;
    for (;; groups -= kGroups) {
      with_constant<kGroups>(least(groups, kGroups),
                             [&](auto g) { strip_tile<R, decltype(g)::value * kParts>(s); });
      if (groups <= kGroups) return;
      s.right += kGroups * s.group_stride;
      s.out += kGroups * kLanes;
    }
  });
}

void rotate(float* x, int dim, const float* angles) {
  const int half = dim / 2;
  for (int i = 0; i < half; i += kWidth) {
    const int n = half - i;
    const F32 a = load_some(x + i, n), b = load_some(x + half + i, n);
    const F32 cosine = load_some(angles + i, n), sine = load_some(angles + half + i, n);
    store_some(x + i, a * cosine - b * sine, n);
    store_some(x + half + i, b * cosine + a * sine, n);
  }
}

// Of an int8 cache. The scale of the slot's value lies kPageSlots further on.
INLINE float* key_scale(const Head& head, int slot) {
  return reinterpret_cast<float*>(head.pages[slot / kPageSlots] + head.scales) + slot % kPageSlots;
}

// Stores the scale that takes a key or value to int8, and returns what rounds a part of it.
INLINE auto rounding_to_bytes(const float* x, int dim, float* scale) {
  F32 peaks = {}, not_finite = {};
  for (int i = 0; i < dim; i += kWidth) {
    const F32 part = load_some(x + i, dim - i);
    peaks = larger(absolute(part), peaks);
    not_finite += part * 0.0f;
  }
  *scale = largest(peaks) / 127.0f + lane_sum(not_finite);
  return [unit = reciprocal(splat(*scale))](F32 part) {
    return to_bytes(to_int(clamp(part * unit, -127.0f, 127.0f)));
  };
}

template <class T, class Narrow>
void write_slot(const Head& head, int slot, const float* key, const float* value, Narrow narrow_key,
                Narrow narrow_value) {
  char* page = head.pages[slot / kPageSlots];
  slot %= kPageSlots;
  T* keys =
      reinterpret_cast<T*>(page + head.keys) + slot / kLanes * head.dim * kLanes + slot % kLanes;
  T* values = reinterpret_cast<T*>(page + head.values) + slot * round_up(head.dim, kLanes);
  for (int i = 0; i < head.dim; i += kWidth) {
    const auto part = narrow_key(load_some(key + i, head.dim - i));
    for (int j = 0; j < least(kWidth, head.dim - i); ++j) keys[(i + j) * kLanes] = part[j];
    store(values + i, narrow_value(load_some(value + i, head.dim - i)));
  }
}

void write_kv(const Head& head, int slot, float* key, const float* value, const float* angles,
              int rotated) {
  if (angles) rotate(key, rotated, angles);
  if (head.format == Format::f32) {
    const auto keep = [](F32 x) { return x; };
    write_slot<float>(head, slot, key, value, keep, keep);
  } else if (head.format == Format::f16) {
    const auto halve = [](F32 x) { return to_f16(x); };
    write_slot<uint16_t>(head, slot, key, value, halve, halve);
  } else {
    float* scale = key_scale(head, slot);
    write_slot<int8_t>(head, slot, key, value, rounding_to_bytes(key, head.dim, scale),
                       rounding_to_bytes(value, head.dim, scale + kPageSlots));
  }
}

// Multiplies what a query has for each slot from `begin` on by the scale of its key, or with
// kPageSlots its value.
void apply_scales(float* by_slot, int begin, int end, const Head& head, int offset) {
  for (int slot = begin; slot < end; slot += kWidth, by_slot += kWidth) {
    store_some(by_slot, load(by_slot) * load(key_scale(head, slot) + offset), end - slot);
  }
}

void add_bias(float* scores, int begin, int end, const Query& query, int reach) {
  const int near = least(end, most(begin, query.position - reach));
  const int far = most(near, least(end, query.position + reach));
  const float before = query.bias[-reach], after = query.bias[reach];
  for (int i = begin; i < near; ++i) scores[i - begin] += before;
  for (int i = near; i < far; ++i) scores[i - begin] += query.bias[i - query.position];
  for (int i = far; i < end; ++i) scores[i - begin] += after;
}

INLINE int text_length(const Query& query) { return query.run + query.branch_length; }
INLINE int slot_of(const Query& query, int position) {
  return position < query.run ? position : query.branch[position - query.run];
}
INLINE float score_scale(Scoring scoring) { return scoring.cap ? 1 : scoring.scale; }

// Turns a query's scores by slot into unnormalised weights by position, both from `begin` on, and
// stores their peak and sum. Positions before its window weigh zero, so `begin` affects no sum.
void weigh(float* scores, int begin, int end, const Query& query, Scoring scoring, float* summary) {
  for (int at = most(begin, query.run); at < end; ++at) {
    scores[at - begin] = scores[slot_of(query, at) - begin];
  }
  if (query.bias) add_bias(scores, begin, end, query, scoring.reach);
  const int length = end - begin;
  if (scoring.cap) soft_cap(scores, length, scoring.scale, scoring.cap, scores);
  for (int i = 0; i < least(query.first - begin, length); ++i) scores[i] = -kInfinity;
  for (int i = length; i < round_up(length, kLanes); ++i) scores[i] = -kInfinity;
  F32 peaks[kParts];
  UNROLL for (int part = 0; part < kParts; ++part) peaks[part] = splat(-kInfinity);
  for (int i = 0; i < length; i += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      peaks[part] = larger(load(scores + i + part * kWidth), peaks[part]);
    }
  }
  UNROLL for (int part = 1; part < kParts; ++part) peaks[0] = larger(peaks[part], peaks[0]);
  const float peak = largest(peaks[0]), scale = score_scale(scoring);
  summary[0] = peak;
  summary[1] = sum_over(length, [&](int i) {
    const F32 weights = exponential((load(scores + i) - peak) * scale);
    store(scores + i, weights);
    return weights;
  });
}

// Pages are the outer loop, so all the queries of a tree share one read of the cache. `vectors` is
// [query][padded], rotated, and `mixed` is this chunk's partial of the first query.
template <class T>
void attend_chunk(const Head& head, const Query* queries, int count, Scoring scoring, int chunk,
                  const float* vectors, float* scores, float* mixed, size_t mixed_stride) {
  const size_t dim = head.dim, padded = round_up(head.dim, kLanes);
  const auto keys = [&](int slot) {
    return reinterpret_cast<const T*>(head.pages[slot / kPageSlots] + head.keys);
  };
  const auto values = [&](int slot) {
    return reinterpret_cast<const T*>(head.pages[slot / kPageSlots] + head.values) +
           slot % kPageSlots * padded;
  };
  const auto between = [](const void* from, const void* to) {
    return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
  };

  // Of the positions that any query sees here: the first one's page, and the end of their slots.
  const int limit = (chunk + 1) * kChunkPositions;
  int begin = limit, slots = 0, longest = 0;
  for (int q = 0; q < count; ++q) {
    const int first = most(queries[q].first, limit - kChunkPositions);
    const int end = least(text_length(queries[q]), limit);
    longest = most(longest, text_length(queries[q]));
    if (first < end) begin = least(begin, first / kPageSlots * kPageSlots);
    if (end > 0) slots = most(slots, slot_of(queries[q], end - 1) + 1);
  }
  if (begin == limit) return;

  const size_t stride = round_up(slots - begin, kPageSlots) + kLanes;
  for (int slot = begin; slot < slots; slot += kPageSlots) {
    const T* next = slot + kPageSlots < slots ? keys(slot + kPageSlots) : values(begin);
    const int groups = divide_up(least(kPageSlots, slots - slot), kLanes);
    for (int q = 0; q < count; q += kTileQueries) {
      multiply_strip<T>({vectors + q * padded, padded, keys(slot), kLanes, dim * kLanes,
                         scores + q * stride + (slot - begin), stride, head.dim, false,
                         between(keys(slot), next)},
                        least(kTileQueries, count - q), groups);
    }
  }
  for (int q = 0; q < count; ++q) {
    constexpr bool kScaled = sizeof(T) == 1;
    const Query& query = queries[q];
    const int end = least(text_length(query), limit);
    if (end <= begin) continue;
    float* const own = scores + q * stride;
    if constexpr (kScaled) apply_scales(own, begin, slots, head, 0);
    weigh(own, begin, end, query, scoring, mixed + q * mixed_stride + padded);
    if constexpr (kScaled) {
      apply_scales(own, begin, least(query.run, end), head, kPageSlots);
      for (int at = most(begin, query.run); at < end; ++at) {
        own[at - begin] *= key_scale(head, slot_of(query, at))[kPageSlots];
      }
    }
  }

  // A query's sum starts at `begin`, and goes on from what is stored at any later position.
  const auto mix = [&](int q, int rows, int position, int slot, int steps, intptr_t ahead) {
    multiply_strip<T>(
        {scores + q * stride + (position - begin), stride, values(slot), padded, kLanes,
         mixed + q * mixed_stride, mixed_stride, steps, position > begin, ahead},
        rows, padded / kLanes);
  };
  const auto shared_run = [&](int q) {
    const int first = q - q % kTileQueries;
    int run = limit;
    for (int i = first; i < least(first + kTileQueries, count); ++i)
      run = least(run, queries[i].run);
    return run;
  };
  for (int slot = begin; slot < least(slots, limit); slot += kPageSlots) {
    // After the last page comes the next head, whose keys follow the values in the first page.
    const int after = slot + kPageSlots;
    const T* next = after >= longest ? values(0) + kPageSlots * padded
                    : after < limit  ? values(after)
                                     : keys(after);
    for (int q = 0; q < count; q += kTileQueries) {
      const int steps = least(kPageSlots, shared_run(q) - slot);
      if (steps > 0)
        mix(q, least(kTileQueries, count - q), slot, slot, steps, between(values(slot), next));
    }
  }
  for (int q = 0; q < count; ++q) {
    const int end = least(text_length(queries[q]), limit);
    for (int at = most(begin, shared_run(q)); at < end; ++at) {
      mix(q, 1, at, slot_of(queries[q], at), 1, 0);
    }
  }
}

void attend(const Head& head, const Query* queries, int count, Scoring scoring, int first, int end,
            Partials partials, float* scratch) {
  const size_t padded = round_up(head.dim, kLanes), size = partial_floats(head.dim);
  for (int q = 0; q < count; ++q) {
    std::memcpy(scratch + q * padded, queries[q].vector, head.dim * sizeof(float));
    if (queries[q].angles) rotate(scratch + q * padded, scoring.rotated, queries[q].angles);
  }
  const auto typed = head.format == Format::f32   ? attend_chunk<float>
                     : head.format == Format::f16 ? attend_chunk<uint16_t>
                                                  : attend_chunk<int8_t>;
  for (int chunk = first; chunk < end; ++chunk) {
    typed(head, queries, count, scoring, chunk, scratch, scratch + count * padded,
          partials.data + (chunk - partials.first_chunk) * size, partials.chunks * size);
  }
}

void merge_chunks(const Query* queries, int count, int dim, Scoring scoring, Partials partials) {
  const size_t padded = round_up(dim, kLanes), size = partial_floats(dim);
  const float scale = score_scale(scoring);
  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    const int first = query.first / kChunkPositions;
    const int chunks = divide_up(text_length(query), kChunkPositions) - first;
    float* const own =
        partials.data + (size_t(q) * partials.chunks + (first - partials.first_chunk)) * size;
    float* const summaries = own + padded;
    float peak = -kInfinity;
    for (int c = 0; c < chunks; ++c) peak = most(summaries[c * size], peak);
    float total = exponential(splat(query.sink - peak * scale))[0];
    for (int c = 0; c < chunks; ++c) {
      const F32 factor = exponential(splat((summaries[c * size] - peak) * scale));
      total += factor[0] * summaries[c * size + 1];
      for (int i = 0; i < dim; i += kWidth) {
        store(own + i, fma(load(own + c * size + i), factor, c ? load(own + i) : F32{}));
      }
    }
    for (int i = 0; i < dim; i += kWidth) store_some(query.out + i, load(own + i) / total, dim - i);
  }
}

}  // namespace
}  // namespace foredraft
