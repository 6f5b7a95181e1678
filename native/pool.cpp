#include "pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

#include "memory.h"

namespace foredraft {
namespace {

// Long enough to bridge the Python between two passes, since waking a thread is slow.
constexpr int kIdleSpinMicroseconds = 1000;
// Longer than a task. Past it the straggler was probably descheduled, and sleeping frees a core.
constexpr int kFinishSpinMicroseconds = 150;
constexpr size_t kLookAheadBytes = 128 << 10;  // Of each run. Both must stay in a core's own cache.

int forks() {
  static std::atomic<int> count{0};
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++count; });
  return count.load(std::memory_order_relaxed);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready, class Idle>
void Pool::Signal::wait(int spin_microseconds, const Ready& ready, const Idle& idle) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::microseconds(spin_microseconds);
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return;
      idle();
    }
  } while (Clock::now() < deadline);
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, ready);
  --sleepers_;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  {
    std::lock_guard between_check_and_sleep(mutex_);
  }
  changed_.notify_all();
}

Pool::Pool(int threads) : workers_(std::make_unique<Workers>()), forks_at_start_(forks()) {
  require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_->threads.emplace_back(&Pool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() {
  if (forks() == forks_at_start_) {
    stop();
  } else {
    static_cast<void>(workers_.release());
  }
}

void Pool::stop() {
  stopping_ = true;
  ++job_;
  workers_->started.notify();
  for (auto& worker : workers_->threads) worker.join();
}

void Pool::dispatch(int count, const void* task, Call call) {
  if (count <= 1 || threads() == 1 || forks() != forks_at_start_) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  task_ = task;
  call_ = call;
  unfinished_ = count;
  const uint64_t total = count, parts = threads();
  for (uint64_t part = 0; part < parts; ++part) {
    shares_[part].range = (total * part / parts) | (total * (part + 1) / parts) << 32;
  }
  ++job_;
  workers_->started.notify();
  drain(0);
  workers_->finished.wait(
      kFinishSpinMicroseconds, [&] { return unfinished_ == 0; }, [&] { look_ahead(0); });
}

void Pool::drain(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    auto& range = shares_[(thread + offset) % threads()].range;
    for (uint64_t seen = range; static_cast<uint32_t>(seen) < seen >> 32;) {
      if (!range.compare_exchange_weak(seen, seen + 1)) continue;
      // The region cannot end while we hold one of its tasks, so `call_` and `task_` are its own.
      call_(task_, static_cast<uint32_t>(seen), thread);
      ++done;
      ++seen;
    }
  }
  if (done && unfinished_.fetch_sub(done) == done) workers_->finished.notify();
}

void Pool::expect(const char* data, size_t bytes) {
  expected_bytes_.store(bytes, std::memory_order_relaxed);
  expected_.store(reinterpret_cast<uintptr_t>(data), std::memory_order_relaxed);
}

// A prefetch cannot fault, so an address that has gone stale does no harm.
void Pool::look_ahead(int thread) {
  Share& own = shares_[thread];
  const uintptr_t data = expected_.load(std::memory_order_relaxed);
  const size_t bytes = expected_bytes_.load(std::memory_order_relaxed), share = bytes / threads();
  if (own.fetching != data) own.fetching = data, own.fetched = 0;
  if (own.fetched >= std::min(share, kLookAheadBytes)) return relax();
  for (int line = 0; line < 8; ++line, own.fetched += 64) {
    const uintptr_t address = data + thread * share + own.fetched;
    __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
    __builtin_prefetch(reinterpret_cast<void*>(address + bytes), 0, 2);
  }
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    workers_->started.wait(
        kIdleSpinMicroseconds, [&] { return job_ != seen; }, [&] { look_ahead(thread); });
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

}  // namespace foredraft
