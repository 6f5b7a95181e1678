#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace foredraft {
namespace {

constexpr int kLeastColumns = 256;  // Of a token that one task prepares.

// Turns up to 16 stored rows at a time into a float32 panel.
class Widener {
 public:
  // The float32 panel has at least `padded` inputs. Those past the rows' end are zero.
  Widener(const FormatKernels& format, int inputs, int padded)
      : format_(format),
        inputs_(inputs),
        blocks_(divide_up(inputs, format.traits.block)),
        packed_(format.traits.panel_bytes(blocks_)),
        wide_(size_t(std::max(padded, blocks_ * format.traits.block)) * kLanes) {}

  const float* operator()(const char* rows, int count) {
    format_.pack(rows, count, inputs_, packed_.data());
    format_.widen(packed_.data(), blocks_, wide_.data());
    return wide_.data();
  }

 private:
  const FormatKernels& format_;
  int inputs_, blocks_;
  std::vector<char> packed_;
  std::vector<float> wide_;
};

}  // namespace

void widen(Format format, const char* rows, int count, int inputs, float* out) {
  const size_t row_bytes = Matrix::stored_row_bytes(format, inputs);
  Widener widener(available_kernels()[0]->of(format), inputs, inputs);
  for (int done = 0; done < count; done += kLanes) {
    const int lanes = std::min(kLanes, count - done);
    const float* panel = widener(rows + done * row_bytes, lanes);
    for (int lane = 0; lane < lanes; ++lane) {
      for (int k = 0; k < inputs; ++k) *out++ = panel[k * kLanes + lane];
    }
  }
}

size_t Matrix::bytes_for(Format format, int outputs, int inputs) {
  require(outputs > 0 && outputs <= kMaxWidth && inputs > 0 && inputs <= kMaxWidth,
          "a matrix needs between 1 and 2^24 outputs and inputs");
  const FormatTraits& traits = traits_of(format);
  require(!traits.stored.inputs || inputs % traits.stored.inputs == 0,
          "rows must be whole blocks of their format");
  return round_up(outputs, 2 * kLanes) / kLanes *
         traits.panel_bytes(divide_up(inputs, traits.block));
}

size_t Matrix::stored_row_bytes(Format format, int inputs) {
  const StoredBlock stored = traits_of(format).stored;
  require(stored.inputs, "no checkpoint holds rows in this format");
  require(inputs > 0 && inputs <= kMaxWidth && inputs % stored.inputs == 0,
          "rows must be whole blocks of their format");
  return size_t(inputs / stored.inputs) * stored.bytes;
}

Matrix::Matrix(std::shared_ptr<Runtime> runtime, Format format, int outputs, int inputs,
               std::vector<float> channel_scales)
    : runtime_(std::move(runtime)),
      format_(runtime_->kernels.of(format)),
      outputs_(outputs),
      inputs_(inputs),
      channel_scales_(std::move(channel_scales)),
      data_(bytes_for(format, outputs, inputs)) {
  require(channel_scales_.empty() || channel_scales_.size() == size_t(inputs),
          "there must be one activation scale for each input");
  data_.interleave(runtime_->numa_nodes);
  if (format_.quantize) channel_scales_.resize(blocks() * format_.traits.block, 1.0f);
}

void Matrix::fill(int first, int count, Format source_format, const char* source) {
  require(first >= 0 && first % kLanes == 0 && count >= 0 && count <= outputs_ - first,
          "the rows do not fit the matrix");
  const size_t row_bytes = stored_row_bytes(source_format, inputs_);
  const auto each_panel = [&](auto write) {
    for (int done = 0; done < count; done += kLanes) {
      write(source + done * row_bytes, std::min(kLanes, count - done),
            panel((first + done) / kLanes));
    }
  };
  const FormatKernels& from = runtime_->kernels.of(source_format);
  if (&from == &format_) {
    return each_panel(
        [&](const char* rows, int lanes, char* to) { format_.pack(rows, lanes, inputs_, to); });
  }
  require(format_.quantize, "the rows are not in a format that this matrix takes");
  Widener widener(from, inputs_, blocks() * format_.traits.block);
  each_panel([&](const char* rows, int lanes, char* to) {
    format_.quantize(widener(rows, lanes), channel_scales_.data(), blocks(), to);
  });
}

void Matrix::read_row(int row, float* out) const {
  format_.read_row(panel(row / kLanes), row % kLanes, channel_scales_.data(), blocks(), out);
}

// A band of tokens must stay in the CPU's cache while the whole matrix streams past it.
int Matrix::band_tokens() const {
  return format_.traits.input_bytes >= format_.traits.block * sizeof(float) ? kMaxTokens / 2
                                                                            : kMaxTokens;
}

size_t Matrix::prepared_bytes(int tokens) const {
  return size_t(tokens) * blocks() * format_.traits.input_bytes;
}

void Matrix::prepare(const float* x, int token, int tokens, void* prepared) const {
  prepare_part(x, 0, inputs_, token, tokens, prepared);
}

void Matrix::prepare_part(const float* x, int first, int end, int token, int tokens,
                          void* prepared) const {
  const size_t before = size_t(first / format_.traits.block) * tokens * format_.traits.input_bytes;
  format_.prepare(x + first, end - first, format_.quantize ? &channel_scales_[first] : nullptr,
                  token, tokens, static_cast<char*>(prepared) + before);
}

void Matrix::copy_prepared(const void* alone, int token, int tokens, void* prepared) const {
  const size_t bytes = format_.traits.input_bytes;
  for (size_t block = 0, end = blocks(); block < end; ++block) {
    std::memcpy(static_cast<char*>(prepared) + (block * tokens + token) * bytes,
                static_cast<const char*>(alone) + block * bytes, bytes);
  }
}

bool Matrix::prepares_like(const Matrix& other) const {
  return &format_ == &other.format_ && inputs_ == other.inputs_ &&
         channel_scales_ == other.channel_scales_;
}

void Matrix::multiply_pair(std::array<int, 2> panels, std::array<int, 2> columns,
                           const void* prepared, int first, int tokens, const float* bias,
                           const Activations* residual, const Activations& out) const {
  Product product{{}, blocks(), prepared, tokens, {}, {}, {}, out.stride()};
  for (int side = 0; side < 2; ++side) {
    product.panels[side] = panel(panels[side]);
    product.out[side] = out[first] + columns[side];
    if (bias) product.bias[side] = bias + panels[side] * kLanes;
    if (residual) product.residual[side] = (*residual)[first] + columns[side];
  }
  format_.multiply(product);
}

void Matrix::multiply(const Activations& x, const std::vector<int>& panels, const float* bias,
                      const Activations* residual, const Activations& out, Buffer& scratch,
                      const Matrix* next) const {
  const int bands = divide_up(x.count, band_tokens());
  const int pairs = static_cast<int>(panels.size() / 2);
  for (int band = 0, first = 0; band < bands; ++band) {
    const int tokens = divide_up(x.count - first, bands - band);
    void* inputs = scratch.fit<char>(prepared_bytes(tokens));
    // Tokens lie side by side in a block, so threads that take other blocks share no cache lines.
    const int columns =
        round_up(std::max(kTaskFloats / tokens, kLeastColumns), format_.traits.block);
    runtime_->pool.run(std::max(1, inputs_ / columns), [&](int part, int) {
      const int end = (part + 2) * columns > inputs_ ? inputs_ : (part + 1) * columns;
      for (int token = 0; token < tokens; ++token) {
        prepare_part(x[first + token], part * columns, end, token, tokens, inputs);
      }
    });
    if (const Matrix* coming = band + 1 < bands ? this : next) coming->expect();
    // Pairing the two halves of the list gives each thread two long sequential streams.
    runtime_->pool.run(pairs, [&](int pair, int) {
      const int left = panels[pair], right = panels[pair + pairs];
      multiply_pair({left, right}, {left * kLanes, right * kLanes}, inputs, first, tokens, bias,
                    residual, out);
    });
    first += tokens;
  }
}

}  // namespace foredraft
