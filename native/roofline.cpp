#include "roofline.h"

#include <chrono>
#include <cstring>

namespace foredraft {
namespace {

template <class Task>
double seconds_on_every_thread(Runtime& runtime, const Task& task) {
  std::lock_guard lock(runtime.busy);
  const auto start = std::chrono::steady_clock::now();
  runtime.pool.run(runtime.pool.threads(), [&](int index, int) { task(index); });
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

Roofline::Roofline(std::shared_ptr<Runtime> runtime, size_t bytes) : runtime_(std::move(runtime)) {
  require(bytes <= size_t{1} << 40, "the buffer is too large");
  data_ = Buffer(bytes);
  std::memset(data_.data(), 1, bytes);  // Untouched pages would all be one shared page of zeros.
}

double Roofline::bytes_per_second(int streams, int prefetch_distance) {
  require(streams >= 1 && streams <= 4, "streams must be between 1 and 4");
  const size_t share = data_.size() / runtime_->pool.threads() / kLine * kLine;
  return data_.size() / seconds_on_every_thread(*runtime_, [&](int index) {
           runtime_->kernels.stream(data_.data() + index * share, share, streams,
                                    prefetch_distance);
         });
}

double Roofline::multiply_adds_per_second(Format format) {
  constexpr int64_t kWork = 4'000'000'000;
  const Arithmetic arithmetic = traits_of(format).arithmetic;
  return double(kWork) * runtime_->pool.threads() / seconds_on_every_thread(*runtime_, [&](int) {
           runtime_->kernels.multiply_add(arithmetic, kWork);
         });
}

}  // namespace foredraft
