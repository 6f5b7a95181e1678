#pragma once

#include <cstddef>
#include <stdexcept>
#include <utility>
#include <vector>

namespace foredraft {

// Refuses a bad argument. Python sees a ValueError.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Zeroed memory, aligned to a cache line. Large buffers ask for huge pages.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes);
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(base_, other.base_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    return *this;
  }
  ~Buffer();

  template <class T = char>
  T* data() const {
    return static_cast<T*>(data_);
  }
  size_t size() const { return size_; }

  // Spreads the pages not yet written evenly over these NUMA nodes. It does nothing if the process
  // has a memory policy of its own, or if the system refuses.
  void interleave(const std::vector<int>& nodes);

  // Makes room for `count` items. Growing discards the contents.
  template <class T>
  T* fit(size_t count) {
    if (count * sizeof(T) > size_) {
      const size_t grown = size_ + size_ / 2;
      *this = Buffer(count * sizeof(T) > grown ? count * sizeof(T) : grown);
    }
    return data<T>();
  }

 private:
  void* base_ = nullptr;
  void* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace foredraft
