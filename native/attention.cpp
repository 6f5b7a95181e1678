// The operations that write and read a cache.
#include <algorithm>

#include "operations.h"

namespace foredraft {
namespace {

// Rows that one task takes. A tree this small reads the cache once.
constexpr int kTreeRows = 64;
constexpr int kPrefillQueries = 24;

struct Task {
  const Batch::Span* span;
  int kv_head, first, count;
};

std::vector<Task> plan(const Batch& batch, int kv_heads, int group) {
  std::vector<Task> tasks;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (const auto& span : batch.spans) {
      const int rows = span.count <= kTreeRows ? span.count : divide_up(kPrefillQueries, group);
      for (int done = 0; done < span.count; done += rows) {
        tasks.push_back({&span, kv_head, span.first + done, std::min(rows, span.count - done)});
      }
    }
  }
  return tasks;
}

// Writes a task's keys, which start at `column` of the first input, and the values after them.
void remember(const Step& step, const Task& task, int column, int kv_heads, int rotated,
              float* key) {
  const Head head = task.span->cache->head(step.layer, task.kv_head);
  for (int row = task.first; row < task.first + task.count; ++row) {
    const float* keys = step.in[0][row] + column + task.kv_head * head.dim;
    std::copy_n(keys, head.dim, key);
    step.runtime.kernels.remember(head, step.batch.rows[row].slot, key, keys + kv_heads * head.dim,
                                  rotated ? step.in[1][row] : nullptr, rotated);
  }
}

// Which keys a query sees: those of its own branch, all of its segment, or all of a source.
enum class Sight { causal, segment, source };

struct Attention {
  int heads, kv_heads, dim;
  Scoring scoring;
  Sight sight;
  int window, source_layer;
  std::vector<float> bias;  // [head][2 * reach + 1]

  int slots(const Step& step, const Task& task) const {
    if (sight == Sight::source) return task.span->cache->source_slots();
    if (step.band) return step.band->chain;
    const int end =
        sight == Sight::causal ? task.first + task.count : task.span->first + task.span->count;
    return step.batch.rows[end - 1].slot + 1;
  }

  void check(const Step& step) const {
    for (const auto& span : step.batch.spans) {
      const Batch::Row& last = step.batch.rows[span.first + span.count - 1];
      require(sight != Sight::segment || step.band || last.position == span.count - 1,
              "an encoder reads one whole chain");
      const Cache* source = span.cache->source().get();
      require(sight != Sight::source || (source && size_t(source_layer) < source->layers().size() &&
                                         source->layers()[source_layer] == LayerShape{heads, dim} &&
                                         source->capacity() >= span.cache->source_slots()),
              "a cache recalls no source that fits this model");
    }
  }

  void attend(const Step& step, const Task& task, Query* queries, float* scratch) const {
    const int group = heads / kv_heads, seen = slots(step, task);
    for (int i = 0; i < task.count * group; ++i) {
      const int row = task.first + i / group, head = task.kv_head * group + i % group;
      const Batch::Row& at = step.batch.rows[row];
      const bool causal = sight == Sight::causal;
      queries[i] = {step.in[0][row] + head * dim,
                    scoring.rotated ? step.in[1][row] : nullptr,
                    step.out[row] + head * dim,
                    window ? std::max(0, at.position + 1 - window) : 0,
                    causal ? at.run : seen,
                    at.branch.data(),
                    causal ? static_cast<int>(at.branch.size()) : 0,
                    at.position,
                    bias.empty() ? nullptr : &bias[head * (2 * scoring.reach + 1) + scoring.reach]};
    }
    const Cache& cache = *task.span->cache;
    const Head head = sight == Sight::source ? cache.source()->head(source_layer, task.kv_head)
                                             : cache.head(step.layer, task.kv_head);
    step.runtime.kernels.attend(head, queries, task.count * group, seen, scoring, scratch);
  }

  void operator()(const Step& step) const {
    check(step);
    const int group = heads / kv_heads;
    const size_t rows = step.batch.rows.size();
    const std::vector<Task> tasks = plan(step.batch, kv_heads, group);

    size_t floats = dim;
    for (const Task& task : tasks) {
      floats =
          std::max(floats, attention_scratch_floats(task.count * group, slots(step, task), dim));
    }
    for (Buffer& scratch : step.scratch) scratch.fit<float>(floats);
    std::vector<Query> queries(rows * heads);  // [kv head][row][group]

    const auto write = [&](int index, int thread) {
      remember(step, tasks[index], heads * dim, kv_heads, scoring.rotated,
               step.scratch[thread].data<float>());
    };
    const auto read = [&](int index, int thread) {
      const Task& task = tasks[index];
      attend(step, task, &queries[(task.kv_head * rows + task.first) * group],
             step.scratch[thread].data<float>());
    };
    const int count = static_cast<int>(tasks.size());
    if (step.band && step.band->writes) {
      step.runtime.pool.run(count, write);
    } else if (step.band || sight == Sight::source) {
      step.runtime.pool.run(count, read);
    } else if (tasks.size() == step.batch.spans.size() * kv_heads) {
      // No task needs the keys of another.
      step.runtime.pool.run(count, [&](int index, int thread) {
        write(index, thread);
        read(index, thread);
      });
    } else {
      step.runtime.pool.run(count, write);
      step.runtime.pool.run(count, read);
    }
  }
};

void check_heads(int heads, int kv_heads, int dim, int rotated) {
  require(kv_heads > 0 && heads >= kv_heads && heads <= 1024 && heads % kv_heads == 0,
          "heads must be a multiple of the key-value heads, and at most 1024");
  require(dim > 0 && dim <= 4096 && rotated >= 0 && rotated <= dim && rotated % 2 == 0,
          "a head's width, or its rotated part, is out of range");
}

}  // namespace

Operation attention(int heads, int kv_heads, int dim, float scale, int rotated, int window,
                    float cap, bool causal, std::vector<float> bias) {
  check_heads(heads, kv_heads, dim, rotated);
  require(window >= 0 && cap >= 0, "a window or a cap cannot be negative");
  require(bias.empty() || (bias.size() <= kMaxWidth && bias.size() % (2 * heads) == size_t(heads)),
          "a bias needs an odd number of terms for each head");
  const Scoring scoring{scale, cap, rotated, static_cast<int>(bias.size()) / heads / 2};
  const Sight sight = causal ? Sight::causal : Sight::segment;
  Operation operation{{(heads + 2 * kv_heads) * dim},
                      heads * dim,
                      Attention{heads, kv_heads, dim, scoring, sight, window, 0, std::move(bias)},
                      true};
  if (rotated) operation.input_widths.push_back(rotated);
  operation.layer = {kv_heads, dim};
  operation.transient = !causal;
  return operation;
}

Operation memorize(int heads, int dim) {
  check_heads(heads, heads, dim, 0);
  const auto run = [=](const Step& step) {
    const std::vector<Task> tasks = plan(step.batch, heads, 1);
    for (Buffer& scratch : step.scratch) scratch.fit<float>(dim);
    step.runtime.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
      remember(step, tasks[index], 0, heads, 0, step.scratch[thread].data<float>());
    });
    for (int row = 0; row < step.out.count; ++row) step.out[row][0] = 0;
  };
  Operation operation{{2 * heads * dim}, 1, run, true};
  operation.layer = {heads, dim};
  return operation;
}

Operation cross_attention(int heads, int dim, float scale, int layer) {
  check_heads(heads, heads, dim, 0);
  require(layer >= 0, "a layer cannot be negative");
  return {{heads * dim},
          heads * dim,
          Attention{heads, heads, dim, {scale, 0, 0, 0}, Sight::source, 0, layer, {}},
          true};
}

}  // namespace foredraft
