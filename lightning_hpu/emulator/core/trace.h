// Counts what a card would compile. Operators run at once; only their signatures wait for a flush.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/hash.h>

#include <atomic>
#include <mutex>
#include <unordered_set>

namespace emulator {

struct Counters {
  std::atomic<int64_t> compilations, flushes, host_syncs, blocking_uploads, uploaded_bytes, downloaded_bytes,
      collective_stalls;
  std::atomic<int64_t> reported_compilations;  // the bridge's own count, which leaves out ordinary eager operators
} counters;

// What becomes of the compiled recipe of an operator that is launched on its own.
enum class Recipe {
  kLight,    // the light eager compiler makes it
  kKept,     // the full compiler makes it, once
  kDropped,  // the full compiler makes it, at every call
};

class Trace {
 public:
  // In lazy mode and inside a compiled region, operators gather into one graph. Otherwise each is its own.
  std::atomic<bool> gathering = false;

  void add(size_t signature, Recipe recipe) {
    {
      const std::lock_guard lock(mutex_);
      pending_ = c10::hash_combine(pending_, signature);
    }
    if (!gathering) flush(recipe);
  }

  void flush(Recipe recipe = Recipe::kKept) {
    const std::lock_guard lock(mutex_);
    if (!pending_) return;
    counters.flushes++;
    const bool is_new = compiled_.insert(std::exchange(pending_, 0)).second;
    counters.compilations += is_new || recipe == Recipe::kDropped;
    counters.reported_compilations += is_new && recipe == Recipe::kKept;
  }

  void wait() {
    flush();
    counters.host_syncs++;
  }

  size_t hash(const c10::IValue& value) const {
    if (value.isTensor()) return hash(value.toTensor());
    if (value.isList()) {
      size_t seed = 1;
      for (const auto& item : value.toListRef()) seed = c10::hash_combine(seed, hash(item));
      return seed;
    }
    const bool plain = value.isInt() || value.isDouble() || value.isBool() || value.isString();
    return plain ? c10::IValue::hash(value) : 0;
  }

 private:
  size_t hash(const at::Tensor& tensor) const {
    if (!tensor.defined()) return 0;
    // Inside a graph a view is a node of its own, so x[0] and x[1] make different graphs.
    const int64_t offset = gathering ? tensor.storage_offset() : 0;
    return c10::get_hash(tensor.sizes(), tensor.strides(), offset, tensor.scalar_type());
  }

  std::mutex mutex_;
  size_t pending_ = 0;
  std::unordered_set<size_t> compiled_;
} trace;

}  // namespace emulator
