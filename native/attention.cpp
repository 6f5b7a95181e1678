// The operations that write and read a KV cache.
#include <algorithm>
#include <cmath>

#include "operations.h"

namespace foredraft {
namespace {

// The most tokens of a tree that one task takes, so that the KV cache is read once.
constexpr int kTreeTokens = 64;
constexpr int kPrefillQueries = 24;

struct Task {
  const Batch::Span* span;
  int kv_head, first, count;
};

std::vector<Task> split_into_tasks(const Batch& batch, int kv_heads, int group) {
  std::vector<Task> tasks;
  for (int kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (const auto& span : batch.spans) {
      const int tokens = span.count <= kTreeTokens ? span.count : divide_up(kPrefillQueries, group);
      for (int done = 0; done < span.count; done += tokens) {
        tasks.push_back({&span, kv_head, span.first + done, std::min(tokens, span.count - done)});
      }
    }
  }
  return tasks;
}

// Writes a task's keys, which start at `column` of the first input, and the values after them.
void write_kv(const Operands& operands, const Task& task, int column, int kv_heads, int rotated,
              float* key) {
  const Head head = task.span->cache->head(operands.layer, task.kv_head);
  for (int token = task.first; token < task.first + task.count; ++token) {
    const float* keys = operands.in[0][token] + column + task.kv_head * head.dim;
    std::copy_n(keys, head.dim, key);
    operands.runtime.kernels.write_kv(head, operands.batch.tokens[token].slot, key,
                                      keys + kv_heads * head.dim,
                                      rotated ? operands.in[1][token] : nullptr, rotated);
  }
}

// Which keys a query sees: those of its own branch, all of its segment, or the cross-attention KV.
enum class Mask { causal, segment, cross };

struct Attention {
  int heads, kv_heads, dim;
  Scoring scoring;
  Mask mask;
  int window, cross_kv_layer;
  std::vector<float> bias;        // [head][2 * reach + 1]
  std::vector<float> sinks = {};  // [head]

  int slots(const Operands& operands, const Task& task) const {
    if (mask == Mask::cross) return task.span->cache->cross_kv_slots();
    if (operands.band) return operands.band->chain;
    const int end =
        mask == Mask::causal ? task.first + task.count : task.span->first + task.span->count;
    return operands.batch.tokens[end - 1].slot + 1;
  }

  void check(const Operands& operands) const {
    for (const auto& span : operands.batch.spans) {
      const Batch::Token& last = operands.batch.tokens[span.first + span.count - 1];
      require(mask != Mask::segment || operands.band || last.position == span.count - 1,
              "an encoder reads one whole chain");
      const Cache* cross = span.cache->cross_kv().get();
      require(mask != Mask::cross || (cross && size_t(cross_kv_layer) < cross->layers().size() &&
                                      cross->layers()[cross_kv_layer] == LayerShape{heads, dim} &&
                                      cross->capacity() >= span.cache->cross_kv_slots()),
              "a KV cache has no cross-attention KV that fits this model");
    }
  }

  void attend(const Operands& operands, const Task& task, Query* queries, float* scratch) const {
    const int group = heads / kv_heads, seen = slots(operands, task);
    for (int i = 0; i < task.count * group; ++i) {
      const int token = task.first + i / group, head = task.kv_head * group + i % group;
      const Batch::Token& at = operands.batch.tokens[token];
      const bool causal = mask == Mask::causal;
      queries[i] = {operands.in[0][token] + head * dim,
                    scoring.rotated ? operands.in[1][token] : nullptr,
                    operands.out[token] + head * dim,
                    window ? std::max(0, at.position + 1 - window) : 0,
                    causal ? at.run : seen,
                    at.branch.data(),
                    causal ? static_cast<int>(at.branch.size()) : 0,
                    at.position,
                    bias.empty() ? nullptr : &bias[head * (2 * scoring.reach + 1) + scoring.reach],
                    sinks.empty() ? -INFINITY : sinks[head]};
    }
    const Cache& cache = *task.span->cache;
    const Head head = mask == Mask::cross ? cache.cross_kv()->head(cross_kv_layer, task.kv_head)
                                          : cache.head(operands.layer, task.kv_head);
    operands.runtime.kernels.attend(head, queries, task.count * group, seen, scoring, scratch);
  }

  void operator()(const Operands& operands) const {
    check(operands);
    const int group = heads / kv_heads;
    const size_t tokens = operands.batch.tokens.size();
    const std::vector<Task> tasks = split_into_tasks(operands.batch, kv_heads, group);

    size_t floats = dim;
    for (const Task& task : tasks) {
      floats = std::max(floats,
                        attention_scratch_floats(task.count * group, slots(operands, task), dim));
    }
    for (Buffer& scratch : operands.scratch) scratch.fit<float>(floats);
    std::vector<Query> queries(tokens * heads);  // [kv head][token][group]

    const auto write = [&](int index, int thread) {
      write_kv(operands, tasks[index], heads * dim, kv_heads, scoring.rotated,
               operands.scratch[thread].data<float>());
    };
    const auto read = [&](int index, int thread) {
      const Task& task = tasks[index];
      attend(operands, task, &queries[(task.kv_head * tokens + task.first) * group],
             operands.scratch[thread].data<float>());
    };
    const int count = static_cast<int>(tasks.size());
    if (operands.band && operands.band->writes) {
      operands.runtime.pool.run(count, write);
    } else if (operands.band || mask == Mask::cross) {
      operands.runtime.pool.run(count, read);
    } else if (tasks.size() == operands.batch.spans.size() * kv_heads) {
      // No task needs the keys of another.
      operands.runtime.pool.run(count, [&](int index, int thread) {
        write(index, thread);
        read(index, thread);
      });
    } else {
      operands.runtime.pool.run(count, write);
      operands.runtime.pool.run(count, read);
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
                    float cap, bool causal, std::vector<float> bias, std::vector<float> sinks) {
  check_heads(heads, kv_heads, dim, rotated);
  require(window >= 0 && cap >= 0, "a window or a cap cannot be negative");
  require(bias.empty() || (bias.size() <= kMaxWidth && bias.size() % (2 * heads) == size_t(heads)),
          "a bias needs an odd number of terms for each head");
  require(sinks.empty() || sinks.size() == size_t(heads), "there must be a sink for each head");
  const Scoring scoring{scale, cap, rotated, static_cast<int>(bias.size()) / heads / 2};
  const Mask mask = causal ? Mask::causal : Mask::segment;
  Operation operation{
      {(heads + 2 * kv_heads) * dim},
      heads * dim,
      Attention{heads, kv_heads, dim, scoring, mask, window, 0, std::move(bias), std::move(sinks)},
      true};
  if (rotated) operation.input_widths.push_back(rotated);
  operation.layer = {kv_heads, dim};
  operation.transient = !causal;
  return operation;
}

Operation write_cross_kv(int heads, int dim) {
  check_heads(heads, heads, dim, 0);
  const auto run = [=](const Operands& operands) {
    const std::vector<Task> tasks = split_into_tasks(operands.batch, heads, 1);
    for (Buffer& scratch : operands.scratch) scratch.fit<float>(dim);
    operands.runtime.pool.run(static_cast<int>(tasks.size()), [&](int index, int thread) {
      write_kv(operands, tasks[index], 0, heads, 0, operands.scratch[thread].data<float>());
    });
    for (int token = 0; token < operands.out.count; ++token) operands.out[token][0] = 0;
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
          Attention{heads, heads, dim, {scale, 0, 0, 0}, Mask::cross, 0, layer, {}},
          true};
}

}  // namespace foredraft
