// Host memory that is pinned for the card. It differs from other memory only in being known.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <map>
#include <mutex>

namespace emulator {

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    const std::lock_guard lock(mutex_);
    sizes_[static_cast<const char*>(data)] = bytes;
    return {data, data, &release, c10::kCPU};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  static bool holds(const void* data) {
    const auto* byte = static_cast<const char*>(data);
    const std::lock_guard lock(mutex_);
    auto block = sizes_.upper_bound(byte);
    if (block == sizes_.begin()) return false;
    --block;
    return byte < block->first + block->second;
  }

 private:
  static void release(void* data) {
    const std::lock_guard lock(mutex_);
    sizes_.erase(static_cast<const char*>(data));
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  // Never destroyed: tensors are freed until the process ends.
  static inline std::mutex& mutex_ = *new std::mutex;
  static inline auto& sizes_ = *new std::map<const char*, size_t>;
} pinned_allocator;

}  // namespace emulator
