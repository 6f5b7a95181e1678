#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace foredraft {

// Runs a parallel region of numbered tasks on the calling thread and `threads - 1` workers.
//
// Each thread starts on its own run of neighbouring tasks, which keeps its reads of memory
// sequential, and then takes what the others have left. A region ends when its tasks are done,
// not when every worker has reported, so a worker that is descheduled holds up at most one task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  // Names two runs of `bytes` that a coming region will share out in order. Threads that have to
  // wait fetch the start of their shares meanwhile, so memory stays busy between two matrices.
  void expect(const char* data, size_t bytes);

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls task(index, thread) for each index under `count`. A task must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);

  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};  // The next task in the low half, the end in the high half.
    alignas(128) uintptr_t fetching = 0;  // What its thread is looking ahead into, and how far.
    size_t fetched = 0;
  };

  // Spins briefly for a condition, then sleeps until `notify`.
  class Signal {
   public:
    template <class Ready, class Idle>
    void wait(int spin_microseconds, const Ready& ready, const Idle& idle);
    void notify();

   private:
    std::mutex mutex_;
    std::condition_variable changed_;
    std::atomic<int> sleepers_{0};
  };

  // What a forked child inherits but must not touch, since fork copies no threads.
  struct Workers {
    Signal started, finished;
    std::vector<std::thread> threads;
  };

  void dispatch(int count, const void* task, Call call);
  void drain(int thread);
  void look_ahead(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::unique_ptr<Workers> workers_;
  int forks_at_start_;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) std::atomic<uint32_t> job_{0};
  std::atomic<bool> stopping_{false};
  std::atomic<uintptr_t> expected_{0};
  std::atomic<size_t> expected_bytes_{0};
};

}  // namespace foredraft
