#include "memory.h"

#include <sys/mman.h>
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>

namespace foredraft {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

bool is_mapped([[maybe_unused]] size_t bytes) {
#ifdef FOREDRAFT_SANITIZE
  return false;  // The address sanitizer watches only the heap.
#else
  return bytes >= kHugePage / 8;
#endif
}

}  // namespace

Buffer::Buffer(size_t bytes) : size_(bytes) {
  if (!is_mapped(bytes)) {
    if (posix_memalign(&base_, 64, bytes ? bytes : 1) != 0) throw std::bad_alloc();
    data_ = std::memset(base_, 0, bytes);
    return;
  }
  base_ = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  if (base_ == MAP_FAILED) throw std::bad_alloc();
  const auto address = reinterpret_cast<uintptr_t>(base_);
  data_ = static_cast<char*>(base_) + (kHugePage - address % kHugePage) % kHugePage;
#ifdef MADV_HUGEPAGE
  madvise(data_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

void Buffer::interleave([[maybe_unused]] const std::vector<int>& nodes) {
#if defined(SYS_mbind) && defined(SYS_get_mempolicy)
  constexpr long kDefaultPolicy = 0, kInterleave = 3, kMaxNodes = 1024, kBits = 8 * sizeof(long);
  if (nodes.empty() || !is_mapped(size_)) return;
  int policy = -1;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0L, nullptr, 0L);
  if (policy != kDefaultPolicy) return;
  unsigned long mask[kMaxNodes / kBits] = {};
  for (int node : nodes) {
    if (node >= 0 && node < kMaxNodes) mask[node / kBits] |= 1UL << node % kBits;
  }
  syscall(SYS_mbind, data_, size_, kInterleave, mask, kMaxNodes + 1, 0L);
#endif
}

Buffer::~Buffer() {
  if (is_mapped(size_)) {
    munmap(base_, size_ + kHugePage);
  } else {
    std::free(base_);
  }
}

}  // namespace foredraft
