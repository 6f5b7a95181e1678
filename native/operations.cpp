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

struct Attention {
  int heads, kv_heads, dim;
  Scoring scoring;
  int window;

  // Rows that one task takes. A tree this small reads the cache once.
  static constexpr int kTreeRows = 64;
  static constexpr int kPrefillQueries = 24;

  struct Task {
    const Batch::Span* span;
    int kv_head, first, count;
  };

  std::vector<Task> plan(const Batch& batch) const {
    const int prefill_rows = divide_up(kPrefillQueries, heads / kv_heads);
    std::vector<Task> tasks;
    for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
      for (const auto& span : batch.spans) {
        const int rows = span.count <= kTreeRows ? span.count : prefill_rows;
        for (int done = 0; done < span.count; done += rows) {
          tasks.push_back({&span, kv_head, span.first + done, std::min(rows, span.count - done)});
        }
      }
    }
    return tasks;
  }

  void operator()(const Step& step) const {
    const auto& rows = step.batch.rows;
    const Kernels& kernels = step.runtime.kernels;
    const Rows& qkv = step.in[0];
    const auto angles = [&](int row) { return step.in.size() > 1 ? step.in[1][row] : nullptr; };
    const auto slots = [&](const Task& task) { return rows[task.first + task.count - 1].slot + 1; };
    const int group = heads / kv_heads;
    const std::vector<Task> tasks = plan(step.batch);

    size_t floats = dim;
    for (const Task& task : tasks) {
      floats = std::max(floats, attention_scratch_floats(task.count * group, slots(task), dim));
    }
    for (Buffer& scratch : step.scratch) scratch.fit<float>(floats);
    std::vector<Query> queries(rows.size() * heads);  // [kv head][row][group]

    const auto remember = [&](int index, int thread) {
      const Task& task = tasks[index];
      const Head head = task.span->cache->head(step.layer, task.kv_head);
      float* key = step.scratch[thread].data<float>();
      for (int row = task.first; row < task.first + task.count; ++row) {
        const float* keys = qkv[row] + (heads + task.kv_head) * dim;
        std::copy_n(keys, dim, key);
        kernels.remember(head, rows[row].slot, key, keys + kv_heads * dim, angles(row),
                         scoring.rotated);
      }
    };
    const auto attend = [&](int index, int thread) {
      const Task& task = tasks[index];
      Query* const own = &queries[(task.kv_head * rows.size() + task.first) * group];
      for (int i = 0; i < task.count * group; ++i) {
        const int row = task.first + i / group, column = (task.kv_head * group + i % group) * dim;
        const Batch::Row& at = rows[row];
        const int first = window ? std::max(0, at.position + 1 - window) : 0;
        own[i] = {qkv[row] + column,
                  angles(row),
                  step.out[row] + column,
                  first,
                  at.run,
                  at.branch.data(),
                  static_cast<int>(at.branch.size())};
      }
      kernels.attend(task.span->cache->head(step.layer, task.kv_head), own, task.count * group,
                     slots(task), scoring, step.scratch[thread].data<float>());
    };

    const int count = static_cast<int>(tasks.size());
    if (tasks.size() == step.batch.spans.size() * kv_heads) {
      // No task needs the keys of another.
      step.runtime.pool.run(count, [&](int index, int thread) {
        remember(index, thread);
        attend(index, thread);
      });
    } else {
      step.runtime.pool.run(count, remember);
      step.runtime.pool.run(count, attend);
    }
  }
};

}  // namespace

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

Operation add_positions(std::shared_ptr<Matrix> table) {
  Operation operation{{table->inputs()},
                      table->inputs(),
                      [table](const Step& step) {
                        for_each_row(step, [&](int row, int) {
                          table->read_row(step.batch.rows[row].position, step.out[row]);
                          for (int i = 0; i < step.out.width; ++i)
                            step.out[row][i] += step.in[0][row][i];
                        });
                      },
                      true};
  operation.runtime = &table->runtime();
  operation.context = table->outputs();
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

Operation attention(int heads, int kv_heads, int dim, float scale, int rotated, int window,
                    float cap) {
  require(kv_heads > 0 && heads >= kv_heads && heads <= 1024 && heads % kv_heads == 0,
          "heads must be a multiple of the key-value heads, and at most 1024");
  require(dim > 0 && dim <= 4096 && rotated >= 0 && rotated <= dim && rotated % 2 == 0,
          "a head's width, or its rotated part, is out of range");
  require(window >= 0 && cap >= 0, "a window or a cap cannot be negative");
  Operation operation{{(heads + 2 * kv_heads) * dim},
                      heads * dim,
                      Attention{heads, kv_heads, dim, {scale, cap, rotated}, window},
                      true};
  if (rotated) operation.input_widths.push_back(rotated);
  operation.layer = {kv_heads, dim};
  return operation;
}

}  // namespace foredraft
