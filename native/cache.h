#pragma once

#include <memory>
#include <vector>

#include "memory.h"
#include "runtime.h"

namespace foredraft {

struct LayerShape {
  int heads, dim;
  bool operator==(const LayerShape& other) const {
    return heads == other.heads && dim == other.dim;
  }
};

// Keys and values in numbered slots. It grows a page at a time; what the slots mean is up to
// Python.
class Cache {
 public:
  Cache(std::shared_ptr<Runtime> runtime, Format format, std::vector<LayerShape> layers);
  Cache(const Cache&) = delete;

  void reserve(int slots);
  // Frees the pages that the first `slots` do not need.
  void release_after(int slots);
  // Copies slot sources[i] to slot first + i. Sources ascend, from `first` on.
  void gather(int first, const std::vector<int>& sources);
  // Names the keys and values of an encoded source, in the first `slots` of another cache.
  void recall(std::shared_ptr<const Cache> source, int slots);
  // A cache of its own with the first `slots` of this one, and the same source.
  std::shared_ptr<Cache> prefix(int slots) const;

  const std::shared_ptr<const Cache>& source() const { return source_; }
  int source_slots() const { return source_slots_; }
  Head head(int layer, int index) const;
  const Runtime& runtime() const { return *runtime_; }
  const std::vector<LayerShape>& layers() const { return layers_; }
  int capacity() const { return static_cast<int>(pages_.size()) * kPageSlots; }
  size_t page_bytes() const { return offsets_.back(); }
  size_t bytes() const { return pages_.size() * page_bytes() + (source_ ? source_->bytes() : 0); }

 private:
  size_t head_bytes(int dim) const;

  std::shared_ptr<Runtime> runtime_;
  Format format_;
  std::vector<LayerShape> layers_;
  std::vector<size_t> offsets_;  // Of each layer in a page, and of the page's end.
  std::vector<Buffer> pages_;
  std::vector<char*> addresses_;
  std::shared_ptr<const Cache> source_;
  int source_slots_ = 0;
};

}  // namespace foredraft
