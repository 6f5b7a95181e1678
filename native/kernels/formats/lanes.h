// A panel's stored blocks: those of 16 rows, with each field as [lane].
#pragma once

#include "../simd.h"

namespace foredraft {
namespace {

// One vector of lanes of a stored block. Offsets are bytes into the block of one row.
struct Lanes {
  const char* block;
  int first;

  INLINE U32 word(int offset) const { return load<U32>(block + offset * kLanes + first * 4); }
  INLINE F32 half(int offset) const { return load_f16(block + offset * kLanes + first * 2); }
  INLINE U32 two_bytes(int offset) const {
    return __builtin_convertvector(load<U16>(block + offset * kLanes + first * 2), U32);
  }
  INLINE U32 byte(int offset) const {
    return (U32)load_i8(block + offset * kLanes + first) & 0xffu;
  }
};

// The bytes of a stored block that are read as words. The fields outside them have one size.
struct Words {
  int first, end, other_bytes;
};

// Turns one stored block of each of `count` rows into fields of [lane].
template <class D>
INLINE void interleave_block(const char* rows, int count, size_t row_bytes, char* out) {
  for (int lane = 0; lane < count; ++lane) {
    char block[D::kStored.bytes];
    std::memcpy(block, rows + lane * row_bytes, sizeof block);
    D::reorder(block);
    const auto spread = [&](int first, int end, auto size) {
      constexpr int kSize = decltype(size)::value;
      for (int at = first; at < end; at += kSize) {
        std::memcpy(out + at * kLanes + lane * kSize, block + at, kSize);
      }
    };
    spread(0, D::kWords.first, Constant<D::kWords.other_bytes>{});
    spread(D::kWords.first, D::kWords.end, Constant<4>{});
    spread(D::kWords.end, sizeof block, Constant<D::kWords.other_bytes>{});
  }
}

}  // namespace
}  // namespace foredraft
