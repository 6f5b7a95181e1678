#include "pool.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <utility>

#include "memory.h"

namespace foredraft {
namespace {

// Long enough to bridge the Python between two passes, since waking a thread is slow.
constexpr int kIdleSpinMicroseconds = 1000;
// Longer than a task. Past it the straggler was probably descheduled, and sleeping frees a core.
constexpr int kFinishSpinMicroseconds = 150;
constexpr size_t kLookAheadBytes = 128 << 10;  // Of each run. Both must stay in a core's own cache.

constexpr std::chrono::microseconds kLendingNap(100);
constexpr uint64_t kOneRegion = uint64_t{1} << 32;

std::atomic<int> borrowers{0};

int forks() {
  static std::atomic<int> count{0};
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++count, borrowers = 0; });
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
  require(threads >= 1 && threads <= kMaxThreads, "threads must be between 1 and 1024");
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
  region_ = region_ / kOneRegion * kOneRegion + kOneRegion;
  workers_->started.notify();
  for (auto& worker : workers_->threads) worker.join();
}

void Pool::confine([[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  if (cpus.empty() || forks() != forks_at_start_) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) {
    if (cpu < 0 || cpu >= CPU_SETSIZE) return;
    CPU_SET(cpu, &set);
  }
  for (auto& worker : workers_->threads) {
    pthread_setaffinity_np(worker.native_handle(), sizeof set, &set);
  }
#endif
}

void Pool::lend_core(bool lent) {
  forks();
  borrowers += lent ? 1 : -1;
}

std::vector<Pool::Timing> Pool::record(int threads) {
  require(threads >= 0 && threads <= kMaxThreads, "threads must be between 0 and 1024");
  if (recorded_threads_) timings_.push_back({lap()});
  recorded_threads_ = threads;
  lap();
  return std::exchange(timings_, {});
}

float Pool::lap() {
  const auto now = Clock::now();
  return std::chrono::duration<float>(now - std::exchange(lap_start_, now)).count();
}

void Pool::time_tasks(int count, const void* task, Call call) {
  const float before = lap();
  Timing& timing = timings_.emplace_back(1 + count, before);
  lap();
  for (int index = 0; index < count; ++index) {
    call(task, index, 0);
    timing[1 + index] = lap();
  }
}

void Pool::dispatch(int count, const void* task, Call call) {
  if (count > 1 && recorded_threads_) return time_tasks(count, task, call);
  if (count <= 1 || threads() == 1 || forks() != forks_at_start_) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  unfinished_.store(count, std::memory_order_relaxed);
  for (int word = 0, left = std::min(count, threads()); left > 0; ++word, left -= 64) {
    open_[word].store(~uint64_t{0} >> std::max(64 - left, 0), std::memory_order_relaxed);
  }
  task_ = task;
  call_ = call;
  const uint64_t region = (region_ / kOneRegion + 1) * kOneRegion + count;
  region_ = region;
  workers_->started.notify();
  drain(region, 0);
  workers_->finished.wait(
      kFinishSpinMicroseconds, [&] { return unfinished_ == 0; }, [&] { look_ahead(0); });
}

void Pool::drain(uint64_t region, int thread) {
  int done = 0;
  for (int share = thread; share >= 0 && region_ == region; share = open_share_after(share)) {
    done += run_share(region, share, thread);
  }
  if (done && unfinished_.fetch_sub(done) == done) workers_->finished.notify();
}

// Runs tasks of a share until it has none left, and counts them.
int Pool::run_share(uint64_t region, int share, int thread) {
  const uint64_t count = region % kOneRegion, none_taken = region - count;
  const uint64_t shares = std::min<uint64_t>(count, threads());
  if (uint64_t(share) >= shares) return 0;
  const uint64_t first = count * share / shares, size = count * (share + 1) / shares - first;
  auto& taken = shares_[share].taken;
  int done = 0;
  for (uint64_t seen = taken;;) {
    // Another region's number is an earlier one's, unless this thread is late.
    const bool begun = seen / kOneRegion == region / kOneRegion;
    const uint64_t next = begun ? seen - none_taken : 0;
    if (begun ? next == size : region_ != region) return done;
    if (!taken.compare_exchange_weak(seen, none_taken + next + 1)) continue;
    // The region cannot end while we hold one of its tasks, so all that follows is its own.
    if (next + 1 == size) open_[share / 64] &= ~(uint64_t{1} << share % 64);
    call_(task_, static_cast<int>(first + next), thread);
    ++done;
    seen = none_taken + next + 1;
  }
}

// The next other share with tasks left, in a circle, or -1.
int Pool::open_share_after(int share) const {
  const int words = (threads() + 63) / 64;
  const uint64_t own = uint64_t{1} << share % 64;
  for (int step = 0; step <= words; ++step) {
    const int word = (share / 64 + step) % words;
    uint64_t bits = open_[word];
    if (step == 0) bits &= ~(own | (own - 1));
    if (step == words) bits &= own - 1;
    if (bits) return word * 64 + __builtin_ctzll(bits);
  }
  return -1;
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
#ifdef __APPLE__  // It has no affinity masks. This class of threads gets the performance cores.
  pthread_set_qos_class_self_np(QOS_CLASS_USER_INITIATED, 0);
#endif
  const auto lends = [&] { return thread == threads() - 1 && borrowers > 0 && !stopping_; };
  for (uint64_t seen = 0;;) {
    workers_->started.wait(
        kIdleSpinMicroseconds, [&] { return region_ != seen; }, [&] { look_ahead(thread); });
    while (lends()) std::this_thread::sleep_for(kLendingNap);
    seen = region_;
    if (stopping_) return;
    drain(seen, thread);
  }
}

}  // namespace foredraft
