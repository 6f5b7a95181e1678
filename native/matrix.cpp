#include "matrix.h"

#include <algorithm>
#include <cstring>

namespace foredraft {
namespace {

// Turns up to 16 rows into columns of words. A last, partial word is completed with zeros.
template <class Word>
void interleave(const char* rows, int count, size_t row_bytes, char* panel) {
  constexpr size_t kWord = sizeof(Word);
  const size_t words = row_bytes / kWord;
  for (size_t first = 0; first < words; first += 64) {
    const size_t end = std::min(first + 64, words);
    for (int lane = 0; lane < count; ++lane) {
      const char* row = rows + lane * row_bytes;
      for (size_t i = first; i < end; ++i) {
        std::memcpy(panel + (i * kLanes + lane) * kWord, row + i * kWord, kWord);
      }
    }
  }
  for (int lane = 0; lane < count && row_bytes % kWord; ++lane) {
    std::memcpy(panel + (words * kLanes + lane) * kWord, rows + lane * row_bytes + words * kWord,
                row_bytes % kWord);
  }
}

}  // namespace

size_t Matrix::bytes_for(Format format, int outputs, int inputs) {
  require(outputs > 0 && outputs <= kMaxWidth && inputs > 0 && inputs <= kMaxWidth,
          "a matrix needs between 1 and 2^24 outputs and inputs");
  return round_up(outputs, 2 * kLanes) / kLanes * panel_bytes(format, divide_up(inputs, kBlock));
}

Matrix::Matrix(std::shared_ptr<Runtime> runtime, Format format, int outputs, int inputs,
               std::vector<float> emphasis)
    : runtime_(std::move(runtime)),
      format_(format),
      outputs_(outputs),
      inputs_(inputs),
      emphasis_(std::move(emphasis)),
      data_(bytes_for(format, outputs, inputs)) {
  require(emphasis_.empty() || emphasis_.size() == size_t(inputs), "emphasis has the wrong length");
  if (is_quantized(format)) emphasis_.resize(blocks() * kBlock, 1.0f);
}

void Matrix::fill(int first, int count, Format source_format, const char* source) {
  require(first >= 0 && first % kLanes == 0 && count >= 0 && count <= outputs_ - first,
          "the rows do not fit the matrix");
  require(!is_quantized(source_format) && (is_quantized(format_) || source_format == format_),
          "the rows are not in a format that this matrix takes");
  const size_t row_bytes = size_t(inputs_) * bits_of(source_format) / 8;
  const auto transpose = source_format == Format::f16 ? interleave<uint16_t> : interleave<uint32_t>;
  std::vector<char> staging(is_quantized(format_) ? panel_bytes(source_format, blocks()) : 0);
  for (int done = 0; done < count; done += kLanes) {
    char* destination = panel((first + done) / kLanes);
    transpose(source + done * row_bytes, std::min(kLanes, count - done), row_bytes,
              staging.empty() ? destination : staging.data());
    if (staging.empty()) continue;
    runtime_->kernels.quantize(source_format, staging.data(), emphasis_.data(), format_,
                               destination, blocks());
  }
}

void Matrix::read_row(int row, float* out) const {
  runtime_->kernels.read_row(format_, panel(row / kLanes), row % kLanes, emphasis_.data(), blocks(),
                             out);
}

void Matrix::multiply(const Rows& x, const std::vector<int>& panels, const float* bias,
                      const Rows* residual, const Rows& out, Buffer& scratch,
                      const Matrix* next) const {
  const Kernels& kernels = runtime_->kernels;
  // A band of rows must stay in cache while the whole matrix streams past it.
  const int bands = divide_up(x.count, is_quantized(format_) ? kMaxRows : kMaxRows / 2);
  const int pairs = static_cast<int>(panels.size() / 2);
  for (int band = 0, first = 0; band < bands; ++band) {
    const int rows = divide_up(x.count - first, bands - band);
    void* inputs = scratch.fit<float>(size_t(rows) * blocks() * kBlock);
    runtime_->pool.run(divide_up(rows, kLanes / 2), [&](int group, int) {
      for (int row = group * kLanes / 2; row < std::min(rows, (group + 1) * kLanes / 2); ++row) {
        kernels.prepare(format_, x[first + row], inputs_, emphasis_.data(), row, rows, inputs);
      }
    });
    if (const Matrix* coming = band + 1 < bands ? this : next) {
      runtime_->pool.expect(coming->data_.data(), coming->data_.size() / 2);
    }
    // Pairing the two halves of the list gives each thread two long sequential streams.
    runtime_->pool.run(pairs, [&](int pair, int) {
      Product product{format_, {}, blocks(), inputs, rows, {}, {}, {}, out.stride()};
      for (int side = 0; side < 2; ++side) {
        const int index = panels[pair + side * pairs], column = index * kLanes;
        product.panels[side] = panel(index);
        product.out[side] = out[first] + column;
        if (bias) product.bias[side] = bias + column;
        if (residual) product.residual[side] = (*residual)[first] + column;
      }
      kernels.multiply(product);
    });
    first += rows;
  }
}

}  // namespace foredraft
