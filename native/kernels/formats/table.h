// The weight formats. The core and Python know them only through this table.
#pragma once

// clang-format off
#include "floats.h"
#include "rotated.h"
#include "gguf.h"
// clang-format on

namespace foredraft {
namespace {

constexpr int kFormatCount = __COUNTER__ - kFirstRegistration;

struct FormatTable {
  FormatKernels entries[kFormatCount];
};

template <int Count = kFormatCount>
constexpr FormatTable format_table() {
  FormatTable table{};
  if constexpr (Count > 1) table = format_table<Count - 1>();
  table.entries[Count - 1] = kernels_of<Registered<Count - 1>>();
  return table;
}

constexpr FormatTable kFormats = format_table();

static_assert(Registered<int(Format::f32)>::kType == FloatType::f32 &&
              Registered<int(Format::f16)>::kType == FloatType::f16 &&
              Registered<int(Format::int8)>::kArithmetic == Arithmetic::bytes);

}  // namespace
}  // namespace foredraft
