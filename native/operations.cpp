#include "operations.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace foredraft {
namespace {

// Calls body(row, thread), in tasks large enough to be worth handing to another thread.
template <class Body>
void for_each_row(const Step& step, const Body& body) {
  const int group = std::max(1, 8192 / step.out.width);
  step.runtime.pool.run(divide_up(step.out.count, group), [&](int task, int thread) {
    const int end = std::min(step.out.count, (task + 1) * group);
    for (int row = task * group; row < end; ++row) body(row, thread);
  });
}

void check_width(int width) { require(width > 0 && width <= kMaxWidth, "a width is out of range"); }

int width_of(const std::vector<float>& values) {
  require(!values.empty() && values.size() <= kMaxWidth / 2, "a vector is empty or too long");
  return static_cast<int>(values.size());
}

}  // namespace

Operation given(int width) {
  check_width(width);
  Operation operation{{},
                      width,
                      [=](const Step& step) {
                        for_each_row(step, [&](int row, int) {
                          std::copy_n(step.given + size_t(row) * width, width, step.out[row]);
                        });
                      },
                      true};
  operation.given = width;
  return operation;
}

Operation embed_tokens(std::shared_ptr<Matrix> table) {
  Operation operation{{},
                      table->inputs(),
                      [table](const Step& step) {
                        for_each_row(step, [&](int row, int) {
                          table->read_row(step.batch.rows[row].token, step.out[row]);
                        });
                      },
                      true};
  operation.runtime = &table->runtime();
  operation.vocabulary = table->outputs();
  return operation;
}

Operation add_positions(std::shared_ptr<Matrix> table, int offset) {
  require(offset >= 0 && offset < table->outputs(), "an offset lies outside the table");
  Operation operation{{table->inputs()},
                      table->inputs(),
                      [table, offset](const Step& step) {
                        for_each_row(step, [&](int row, int) {
                          table->read_row(step.batch.rows[row].position + offset, step.out[row]);
                          for (int i = 0; i < step.out.width; ++i)
                            step.out[row][i] += step.in[0][row][i];
                        });
                      },
                      true};
  operation.runtime = &table->runtime();
  operation.context = table->outputs() - offset;
  return operation;
}

Operation rotary_angles(std::vector<float> frequencies, float amplitude) {
  const int half = width_of(frequencies);
  return {{},
          2 * half,
          [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              for (int i = 0; i < half; ++i) {
                // The product is rounded to float32, as in transformers.
                const double angle =
                    static_cast<float>(step.batch.rows[row].position) * frequencies[i];
                step.out[row][i] = amplitude * static_cast<float>(std::cos(angle));
                step.out[row][half + i] = amplitude * static_cast<float>(std::sin(angle));
              }
            });
          },
          true};
}

Operation normalize(std::vector<float> weight, std::vector<float> bias, float epsilon,
                    bool centre) {
  const int width = width_of(weight);
  require(bias.empty() || bias.size() == weight.size(), "a bias has the wrong length");
  return {{width}, width, [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              step.runtime.kernels.normalize(step.in[0][row], width, centre, epsilon, weight.data(),
                                             bias.empty() ? nullptr : bias.data(), step.out[row]);
            });
          }};
}

Operation linear(std::shared_ptr<Matrix> matrix, std::vector<float> bias, bool residual) {
  require(bias.empty() || bias.size() == size_t(matrix->outputs()), "a bias has the wrong length");
  if (!bias.empty()) bias.resize(matrix->panels() * kLanes);
  std::vector<int> panels(matrix->panels());
  std::iota(panels.begin(), panels.end(), 0);
  Operation operation{{matrix->inputs()}, matrix->outputs(), [=](const Step& step) {
                        matrix->multiply(step.in[0], step.columns ? *step.columns : panels,
                                         bias.empty() ? nullptr : bias.data(),
                                         residual ? &step.in[1] : nullptr, step.out,
                                         step.scratch[0], step.next_matrix);
                      }};
  if (residual) operation.input_widths.push_back(matrix->outputs());
  operation.runtime = &matrix->runtime();
  operation.matrix = matrix.get();
  return operation;
}

Operation activate(Activation kind, int width, bool gated) {
  check_width(width);
  return {{gated ? 2 * width : width}, width, [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              const float* x = step.in[0][row];
              step.runtime.kernels.activate(kind, x, gated ? x + width : nullptr, width,
                                            step.out[row]);
            });
          }};
}

Operation normalize_heads(std::vector<float> weight, int dim, int width, float epsilon) {
  const int covered = width_of(weight);
  check_width(width);
  require(dim > 0 && covered % dim == 0 && covered <= width, "the weight must cover whole heads");
  return {{width}, width, [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              const float* x = step.in[0][row];
              for (int i = 0; i < covered; i += dim) {
                step.runtime.kernels.normalize(x + i, dim, false, epsilon, &weight[i], nullptr,
                                               step.out[row] + i);
              }
              std::copy(x + covered, x + width, step.out[row] + covered);
            });
          }};
}

Operation scale(int width, float factor) {
  check_width(width);
  return {{width}, width, [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              std::transform(step.in[0][row], step.in[0][row] + width, step.out[row],
                             [=](float x) { return x * factor; });
            });
          }};
}

Operation add(int width) {
  check_width(width);
  return {{width, width}, width, [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              std::transform(step.in[0][row], step.in[0][row] + width, step.in[1][row],
                             step.out[row], std::plus());
            });
          }};
}

Operation soft_cap(int width, float cap) {
  check_width(width);
  require(cap > 0, "a cap must be positive");
  return {{width}, width, [=](const Step& step) {
            for_each_row(step, [&](int row, int) {
              step.runtime.kernels.soft_cap(step.in[0][row], width, 1, cap, step.out[row]);
            });
          }};
}

}  // namespace foredraft
