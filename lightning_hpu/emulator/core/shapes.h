// For estimates: large operators run only PyTorch's meta kernels, and their tensors are pages that are never touched.
//
// Whole numbers, masks and small tensors are still computed, since scripts and libraries steer by them. Whatever
// follows from a skipped operator is marked as unknown, and reads as zero.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <sys/mman.h>

#include <cstring>
#include <deque>

#include "arithmetic.h"
#include "memory.h"

namespace emulator {

bool shapes_only = false;

// Each block has its size in a header, since oneDNN frees by the address alone.
struct UntouchedPages final : c10::Allocator {
  static constexpr size_t kHeader = 64, kLeastMapped = 1 << 16;

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device cpu(c10::kCPU);
    if (!bytes) return {nullptr, nullptr, &release, cpu};
    const size_t size = kHeader + (bytes + kHeader - 1) / kHeader * kHeader;
    void* start = size < kLeastMapped
                      ? std::memset(std::aligned_alloc(kHeader, size), 0, size)
                      : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    TORCH_CHECK_WITH(OutOfMemoryError, start != MAP_FAILED, "This host gives no addresses for ", bytes, " bytes.");
    *static_cast<size_t*>(start) = size;
    void* data = static_cast<char*>(start) + kHeader;
    return {data, data, &release, cpu};
  }
  static void release(void* data) {
    if (!data) return;
    void* start = static_cast<char*>(data) - kHeader;
    if (const size_t size = *static_cast<size_t*>(start); size < kLeastMapped)
      std::free(start);
    else
      munmap(start, size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} untouched_pages;

void use_shapes_only() {
  shapes_only = true;
  memory_limit = std::numeric_limits<int64_t>::max();
  c10::SetCPUAllocator(&untouched_pages, /*priority=*/1);
}

bool is_large(const at::Tensor& tensor) { return tensor.numel() > (tensor.is_floating_point() ? 1 << 12 : 1 << 24); }

bool has_unknown(const Stack& values) {
  bool found = false;
  for (const auto& value : values)
    for_tensors(value, [&](const at::Tensor& tensor) { found |= tensor.is_hpu() && block_of(tensor).is_unknown; });
  return found;
}

void mark_unknown(const c10::IValue& value) {
  for_tensors(value, [](const at::Tensor& tensor) { block_of(tensor).is_unknown = true; });
}

// Each distinct call of an operator, on meta tensors, and how often it came.
class Launches {
 public:
  bool is_counting = true;  // off within a compiled graph, which is counted as a whole

  Stack run(const c10::OperatorHandle& op, size_t signature, const Stack& arguments, bool& is_unknown) {
    for (const auto& argument : arguments) signature = c10::hash_combine(signature, argument.isDouble());
    const auto [entry, is_new] = places_.try_emplace(signature, launches_.size());
    if (is_new) launches_.push_back(describe(op, arguments));
    auto& launch = launches_[entry->second];
    launch.calls += is_counting;
    if (!launch.is_skipped) {
      try {
        return compute(op, arguments);
      } catch (const c10::Error&) {  // an operator may refuse the zeros
        if (!is_unknown || !launch.has_results) throw;
      }
    }
    is_unknown = true;
    return blank_results(launch, arguments);
  }

  // Tuples of the name, the overload, the arguments, the results and the calls since the last time.
  c10::IValue take() {
    c10::impl::GenericList taken(c10::AnyType::get());
    for (auto& launch : launches_)
      if (const int64_t calls = std::exchange(launch.calls, 0)) {
        const auto& schema = launch.op.schema();
        const auto tuple = [](Stack values) {
          for (auto& value : values)
            if (value.isTensor() && !value.toTensor().defined()) value = {};
          return c10::ivalue::Tuple::create(std::move(values));
        };
        const auto arguments = tuple(launch.arguments), results = tuple(launch.results);
        taken.push_back(tuple({schema.name(), schema.overload_name(), arguments, results, calls}));
      }
    return taken;
  }

 private:
  struct Launch {
    c10::OperatorHandle op;
    Stack arguments, results;
    bool has_results = false, is_skipped = false;
    int64_t calls = 0;
  };

  static c10::IValue to_meta(const c10::IValue& value) {
    if (value.isDevice()) return c10::Device(c10::kMeta);
    if (value.isGenerator()) return {};
    return map_tensors(value, [](const at::Tensor& tensor) {
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
      return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options().device(c10::kMeta));
    });
  }

  static Launch describe(const c10::OperatorHandle& op, const Stack& arguments) {
    static const Names layers{"mm", "addmm", "bmm", "baddbmm", "_convolution", "embedding", "fp8_gemm_v2"};
    const auto& schema = op.schema();
    Launch launch{op};
    for (const auto& argument : arguments) launch.arguments.push_back(to_meta(argument));
    const bool needs_values = op.hasTag(at::Tag::data_dependent_output);
    launch.has_results = !needs_values && infer(launch);
    launch.is_skipped = layers.count(base_name(schema));
    for (const auto& values : {launch.arguments, launch.results})
      for (const auto& value : values)
        for_tensors(value, [&](const at::Tensor& tensor) { launch.is_skipped |= is_large(tensor); });
    launch.is_skipped &= launch.has_results;
    return launch;
  }

  static bool infer(Launch& launch) {
    static const auto convolution = c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", "");
    const auto& schema = launch.op.schema();
    if (schema.name().back() == '_' && schema.returns().size() < 2) {  // in place
      launch.results.assign(schema.returns().size(), launch.arguments.front());
      return true;
    }
    const bool convolves = schema.name() == "aten::_convolution";  // which has no meta kernel of its own
    Stack stack(launch.arguments.begin(), convolves ? launch.arguments.begin() + 9 : launch.arguments.end());
    try {
      (convolves ? convolution : launch.op).redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
    } catch (const std::exception&) {  // its shape depends on values, or the real kernel will say what is wrong
      return false;
    }
    launch.results = std::move(stack);
    return true;
  }

  static Stack blank_results(const Launch& launch, const Stack& arguments) {
    Stack results;
    for (const auto& result : launch.results)
      results.push_back(map_tensors(result, [&](const at::Tensor& meta) {
        for (size_t i = 0; i < arguments.size(); i++)
          if (launch.arguments[i].isTensor() && launch.arguments[i].toTensor().is_same(meta))
            return at::Tensor(arguments[i].toTensor().resize_(meta.sizes()));
        return at::empty_strided(meta.sizes(), meta.strides(), meta.options().device(c10::kCPU));
      }));
    return results;
  }

  std::unordered_map<size_t, size_t> places_;
  std::deque<Launch> launches_;
};
Launches& launches = *new Launches;

}  // namespace emulator
