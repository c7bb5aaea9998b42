// Counts the operators that the bridge runs on the CPU, for want of a kernel.
#pragma once

#include "graphs.h"

namespace emulator {

class CpuFallbacks {
 public:
  void expect(const std::vector<std::string>& overloads, bool lazy) {
    for (const auto& name : overloads) always_.insert("aten::" + name);
    lazy_ = lazy;
  }

  bool count(const c10::FunctionSchema& schema, const Stack& arguments) {
    const auto& overload = schema.overload_name();
    const auto name = overload.empty() ? schema.name() : schema.name() + "." + overload;
    if (!always_.count(name) && !lacks_these_arguments(schema, arguments)) return false;
    TORCH_CHECK(!capture, "cpu fallback is not supported during hpu graph capturing, and a card has no kernel for ",
                schema.name(), ".");
    const std::lock_guard lock(mutex_);
    counts_[schema.name()]++;
    return true;
  }

  c10::Dict<std::string, int64_t> counts() {
    const std::lock_guard lock(mutex_);
    c10::Dict<std::string, int64_t> used;
    for (const auto& [name, count] : counts_) used.insert(name, count);
    return used;
  }

 private:
  bool lacks_these_arguments(const c10::FunctionSchema& schema, const Stack& arguments) const {
    const auto name = base_name(schema);
    const auto named = [&](const char* argument) { return argument_named(argument, schema, arguments); };
    const auto is_true = [&](const char* argument) { return named(argument).isBool() && named(argument).toBool(); };
    const auto input = [&] { return arguments.front().toTensor(); };
    if (name == "index_select") return input().dim() > 5;
    if (name == "unique_dim") return is_true("sorted");
    if (name == "embedding_dense_backward") return is_true("scale_grad_by_freq");
    if (name == "index_reduce")
      return named("reduce").toStringRef() != "amax" || named("dim").toInt() != 0 || !is_true("include_self");
    if (name == "sort" && is_true("stable") && input().dim()) {
      const auto dim = c10::maybe_wrap_dim(named("dim").toInt(), input().dim());
      return dim == 0 || input().size(dim) > 37;
    }
    bool has_index_on_host = false;
    if (name == "index" && !lazy_)
      for_tensors(arguments[1], [&](const at::Tensor& index) { has_index_on_host |= index.is_cpu(); });
    return has_index_on_host;
  }

  bool lazy_ = false;
  std::unordered_set<std::string> always_;
  std::mutex mutex_;
  std::unordered_map<std::string, int64_t> counts_;
} cpu_fallbacks;

}  // namespace emulator
