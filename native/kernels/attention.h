// Attention over a paged cache. Every sum runs in the order of positions in the text, never in
// the order of slots, so a token gets the same bits wherever its ancestors are stored.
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
    return __builtin_convertvector(to_int(clamp(part * unit, -127.0f, 127.0f)), Bytes);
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

// Multiplies what a query has for each slot by the scale of its key, or with kPageSlots its value.
void apply_scales(float* by_slot, int begin, int end, const Head& head, int offset) {
  for (int slot = begin; slot < end; slot += kWidth) {
    const F32 scales = load(key_scale(head, slot) + offset);
    store_some(by_slot + slot, load(by_slot + slot) * scales, end - slot);
  }
}

void add_bias(float* scores, int begin, int end, const Query& query, int reach) {
  const int near = most(begin, query.position - reach), far = least(end, query.position + reach);
  const float before = query.bias[-reach], after = query.bias[reach];
  for (int i = begin; i < near; ++i) scores[i] += before;
  for (int i = near; i < far; ++i) scores[i] += query.bias[i - query.position];
  for (int i = far; i < end; ++i) scores[i] += after;
}

// Turns a query's scores by slot into unnormalised weights by position, from `begin` on, and
// returns their sum. Positions before its window weigh zero, so `begin` does not affect any sum.
float weigh(float* scores, int begin, const Query& query, Scoring scoring) {
  for (int i = 0; i < query.branch_length; ++i) scores[query.run + i] = scores[query.branch[i]];
  if (query.bias) add_bias(scores, begin, query.run + query.branch_length, query, scoring.reach);
  scores += begin;
  const int length = query.run + query.branch_length - begin;
  if (scoring.cap) soft_cap(scores, length, scoring.scale, scoring.cap, scores);
  const float scale = scoring.cap ? 1 : scoring.scale;
  for (int i = 0; i < query.first - begin; ++i) scores[i] = -kInfinity;
  for (int i = length; i < round_up(length, kLanes); ++i) scores[i] = -kInfinity;
  F32 peaks[kParts];
  UNROLL for (int part = 0; part < kParts; ++part) peaks[part] = splat(-kInfinity);
  for (int i = 0; i < length; i += kLanes) {
    UNROLL for (int part = 0; part < kParts; ++part) {
      peaks[part] = larger(load(scores + i + part * kWidth), peaks[part]);
    }
  }
  UNROLL for (int part = 1; part < kParts; ++part) peaks[0] = larger(peaks[part], peaks[0]);
  const float peak = largest(peaks[0]);
  const float sink = exponential(splat(query.sink - peak * scale))[0];
  return sink + sum_over(length, [&](int i) {
           const F32 weights = exponential((load(scores + i) - peak) * scale);
           store(scores + i, weights);
           return weights;
         });
}

// Pages are the outer loop, so all the queries of a tree share one read of the cache.
template <class T>
void attend_as(const Head& head, const Query* queries, int count, int slots, Scoring scoring,
               float* scratch) {
  const size_t dim = head.dim, padded = round_up(head.dim, kLanes);
  const size_t stride = round_up(slots, kPageSlots) + kLanes;
  float* const scores = scratch;                   // [count][stride]
  float* const vectors = scores + count * stride;  // [count][padded]
  float* const mixed = vectors + count * padded;   // [count][padded]
  float* const totals = mixed + count * padded;    // [count]
  const int pages = divide_up(slots, kPageSlots);
  const auto keys = [&](int page) {
    return reinterpret_cast<const T*>(head.pages[page] + head.keys);
  };
  const auto values = [&](int slot) {
    return reinterpret_cast<const T*>(head.pages[slot / kPageSlots] + head.values) +
           slot % kPageSlots * padded;
  };
  const auto between = [](const void* from, const void* to) {
    return reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from);
  };

  int begin = slots;  // Of the first page that any query sees.
  for (int q = 0; q < count; ++q) {
    begin = least(begin, least(queries[q].first, queries[q].run) / kPageSlots * kPageSlots);
    std::memcpy(vectors + q * padded, queries[q].vector, dim * sizeof(float));
    if (queries[q].angles) rotate(vectors + q * padded, scoring.rotated, queries[q].angles);
  }
  for (int page = begin / kPageSlots; page < pages; ++page) {
    const intptr_t ahead = between(keys(page), page + 1 < pages ? keys(page + 1) : values(begin));
    const int groups = divide_up(least(kPageSlots, slots - page * kPageSlots), kLanes);
    for (int q = 0; q < count; q += kTileQueries) {
      multiply_strip<T>({vectors + q * padded, padded, keys(page), kLanes, dim * kLanes,
                         scores + q * stride + page * kPageSlots, stride, head.dim, false, ahead},
                        least(kTileQueries, count - q), groups);
    }
  }
  for (int q = 0; q < count; ++q) {
    constexpr bool kScaled = sizeof(T) == 1;
    const Query& query = queries[q];
    float* const own = scores + q * stride;
    if constexpr (kScaled) apply_scales(own, begin, slots, head, 0);
    totals[q] = weigh(own, begin, query, scoring);
    if constexpr (kScaled) {
      apply_scales(own, begin, query.run, head, kPageSlots);
      for (int i = 0; i < query.branch_length; ++i) {
        own[query.run + i] *= key_scale(head, query.branch[i])[kPageSlots];
      }
    }
  }

  std::memset(mixed, 0, count * padded * sizeof(float));
  const auto mix = [&](int q, int rows, int position, int slot, int steps, intptr_t ahead) {
    multiply_strip<T>({scores + q * stride + position, stride, values(slot), padded, kLanes,
                       mixed + q * padded, padded, steps, true, ahead},
                      rows, padded / kLanes);
  };
  const auto shared_run = [&](int q) {
    const int first = q - q % kTileQueries;
    int run = slots;
    for (int i = first; i < least(first + kTileQueries, count); ++i)
      run = least(run, queries[i].run);
    return run;
  };
  for (int slot = begin; slot < slots; slot += kPageSlots) {
    // After the last page comes the next head, whose keys follow these values in the first page.
    const T* next =
        slot + kPageSlots < slots ? values(slot + kPageSlots) : values(begin) + kPageSlots * padded;
    for (int q = 0; q < count; q += kTileQueries) {
      const int steps = least(kPageSlots, shared_run(q) - slot);
      if (steps > 0)
        mix(q, least(kTileQueries, count - q), slot, slot, steps, between(values(slot), next));
    }
  }
  for (int q = 0; q < count; ++q) {
    const Query& query = queries[q];
    for (int slot = shared_run(q); slot < query.run; ++slot) mix(q, 1, slot, slot, 1, 0);
    for (int i = 0; i < query.branch_length; ++i) mix(q, 1, query.run + i, query.branch[i], 1, 0);
    for (int i = 0; i < head.dim; i += kWidth) {
      store_some(query.out + i, load(mixed + q * padded + i) / totals[q], head.dim - i);
    }
  }
}

void attend(const Head& head, const Query* queries, int count, int slots, Scoring scoring,
            float* scratch) {
  const auto typed = head.format == Format::f32   ? attend_as<float>
                     : head.format == Format::f16 ? attend_as<uint16_t>
                                                  : attend_as<int8_t>;
  typed(head, queries, count, slots, scoring, scratch);
}

}  // namespace
}  // namespace foredraft
