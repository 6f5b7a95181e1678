// Searches and sums over logits, on the threads of the pass that probably made them.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <vector>

#include "runtime.h"

namespace foredraft::scores {

constexpr int kPartScores = 1 << 14;  // Fixed, so that no sum depends on the threads.

// Of the calling thread's last pass. Its workers are then still awake.
inline std::weak_ptr<Runtime>& last_runtime() {
  thread_local std::weak_ptr<Runtime> runtime;
  return runtime;
}

// Calls task(index) for each index under `count`: on that runtime's pool, unless it is in use.
template <class Task>
void run(int count, const Task& task) {
  if (const auto runtime = last_runtime().lock()) {
    if (const std::unique_lock lock{runtime->busy, std::try_to_lock}) {
      return runtime->pool.run(count, [&](int index, int) { task(index); });
    }
  }
  for (int index = 0; index < count; ++index) task(index);
}

inline void top_k(const float* logits, int rows, int width, int k, int32_t* tokens,
                  float* probabilities) {
  run(rows, [&](size_t row) {
    available_kernels()[0]->top_k(logits + row * width, width, k, tokens + row * k,
                                  probabilities + row * k);
  });
}

// As the kernel of this name.
inline int best_from(const float* scores, const float* noise, int width, float floor) {
  std::vector<int> found(divide_up(width, kPartScores));
  run(static_cast<int>(found.size()), [&](int part) {
    const int first = part * kPartScores;
    const int at =
        available_kernels()[0]->best_from(scores + first, noise ? noise + first : nullptr,
                                          std::min(kPartScores, width - first), floor);
    found[part] = at < 0 ? at : first + at;
  });
  const auto sum = [&](int token) { return scores[token] + (noise ? noise[token] : 0); };
  int best = -1;
  for (int token : found) {
    if (token < 0) continue;
    if (std::isnan(sum(token))) return token;
    if (best < 0 || sum(token) > sum(best)) best = token;
  }
  return best;
}

// The sums of exp((score - peak) * scale) over all scores, and over those above `level`.
inline std::pair<double, double> masses(const float* scores, int width, float peak, float scale,
                                        float level) {
  std::vector<std::array<double, 2>> parts(divide_up(width, kPartScores));
  run(static_cast<int>(parts.size()), [&](int part) {
    const int first = part * kPartScores;
    std::array<double, 2> own{};
    available_kernels()[0]->add_masses(scores + first, std::min(kPartScores, width - first), peak,
                                       scale, level, own.data());
    parts[part] = own;
  });
  std::pair<double, double> sums;
  for (const auto& [all, above] : parts) sums.first += all, sums.second += above;
  return sums;
}

}  // namespace foredraft::scores
