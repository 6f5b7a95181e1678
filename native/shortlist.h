// Chooses, from a low-rank estimate of the logits, the panels of an output layer to multiply.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "operations.h"

namespace foredraft {

class Shortlist {
 public:
  // The estimate is x downᵀ upᵀ + bias. Each token chooses `count` panels.
  Shortlist(std::shared_ptr<Matrix> down, std::shared_ptr<Matrix> up, std::vector<float> bias,
            int count)
      : down_(std::move(down)), up_(std::move(up)), bias_(std::move(bias)), count_(count) {
    bias_.resize(up_->panels() * kLanes, -INFINITY);
  }

  // Adds to `panels`, which then ascend and are an even number.
  void extend(std::vector<int>& panels, const Operands& operands) {
    const Activations& x = operands.in[0];
    const Activations& estimates = operands.out;  // The exact logits take their place.
    const size_t floats = x.count * Activations::stride_for(down_->outputs());
    const Activations codes{codes_.fit<float>(floats), x.count, down_->outputs()};
    down_->multiply(x, all(*down_), nullptr, nullptr, codes, operands.scratch[0], up_.get());
    up_->multiply(codes, all(*up_), bias_.data(), nullptr, estimates, operands.scratch[0], nullptr);

    const int total = up_->panels(), count = std::min(count_, total);
    std::vector<float> peaks(size_t(x.count) * total), ranked(peaks.size()), floors(x.count);
    operands.runtime.pool.run(x.count, [&](int token, int) {
      float* const own = &peaks[size_t(token) * total];
      float* const sorted = &ranked[size_t(token) * total];
      for (int panel = 0; panel < total; ++panel) {
        own[panel] = sorted[panel] = peak(estimates[token] + panel * kLanes);
      }
      std::nth_element(sorted, sorted + total - count, sorted + total);
      floors[token] = sorted[total - count];
    });

    std::vector<char> chosen(total);
    for (int panel : panels) chosen[panel] = true;
    for (int token = 0; token < x.count; ++token) {
      const float* own = &peaks[size_t(token) * total];
      for (int panel = 0; panel < total; ++panel) chosen[panel] |= own[panel] >= floors[token];
    }
    if (std::count(chosen.begin(), chosen.end(), true) % 2) {
      *std::find(chosen.begin(), chosen.end(), false) = true;
    }
    panels.clear();
    for (int panel = 0; panel < total; ++panel) {
      if (chosen[panel]) panels.push_back(panel);
    }
  }

 private:
  static std::vector<int> all(const Matrix& matrix) {
    std::vector<int> panels(matrix.panels());
    std::iota(panels.begin(), panels.end(), 0);
    return panels;
  }

  // Never a NaN, which could not be sorted.
  static float peak(const float* values) {
    float peaks[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    for (int i = 0; i < kLanes; ++i) peaks[i % 4] = std::max(peaks[i % 4], values[i]);
    return std::max({peaks[0], peaks[1], peaks[2], peaks[3]});
  }

  std::shared_ptr<Matrix> down_, up_;
  std::vector<float> bias_;
  int count_;
  Buffer codes_;
};

// The product of an output layer. Where a pass wants only some panels, it adds the shortlist's.
inline Operation shortlisted(Operation product, std::shared_ptr<Matrix> down,
                             std::shared_ptr<Matrix> up, std::vector<float> bias, int count) {
  const Matrix* head = product.matrix;
  require(head && product.input_widths.size() == 1 && product.width == head->outputs() &&
              down->inputs() == product.input_widths[0] && up->inputs() == down->outputs() &&
              up->outputs() == head->outputs() && bias.size() == size_t(up->outputs()) && count > 0,
          "a shortlist does not fit its output layer");
  require(&down->runtime() == product.runtime && &up->runtime() == product.runtime,
          "weights belong to another runtime");
  const auto shortlist = std::make_shared<Shortlist>(down, up, std::move(bias), count);
  product.run = [shortlist, run = product.run](const Operands& operands) {
    if (operands.columns && operands.out.count) shortlist->extend(*operands.columns, operands);
    run(operands);
  };
  return product;
}

}  // namespace foredraft
