// Autocast's kernels. They are C++ as the bridge's are, so that a kernel laid over them can be taken off again.
#pragma once

#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "values.h"

namespace emulator {

enum class Cast { lower, lower_first, fp32, promote };

bool is_eligible(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.scalar_type() != c10::kDouble && tensor.device().is_hpu();
}

template <Cast cast>
void cast_and_run(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastHPU);
  const auto first = stack->end() - op.schema().arguments().size();
  const auto last = cast == Cast::lower_first ? first + 1 : stack->end();
  auto type = cast == Cast::fp32 ? c10::kFloat : at::autocast::get_autocast_dtype(c10::kHPU);
  for (auto value = first; cast == Cast::promote && value != last; value++)
    for_tensors(*value, [&](const at::Tensor& tensor) {
      if (is_eligible(tensor) && tensor.scalar_type() == c10::kFloat) type = c10::kFloat;
    });
  for (auto value = first; value != last; value++)
    *value = map_tensors(*value, [&](const at::Tensor& x) { return is_eligible(x) ? x.to(type) : x; });
  op.callBoxed(stack);
}

// `casts` has "lower", "lower_first", "fp32" or "promote" for each name such as "mul".
void register_autocast(c10::Dict<std::string, std::string> casts) {
  using torch::CppFunction;
  const auto key = c10::DispatchKey::AutocastHPU;
  (new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__))->fallback(CppFunction::makeFallthrough());
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->schema().is_mutable()) continue;
    const auto found = casts.find(name.name.substr(sizeof("aten::") - 1));
    if (found == casts.end()) continue;
    const std::string cast = found->value(), qualified = c10::toString(name);
    if (cast == "lower")
      library.impl(qualified.c_str(), CppFunction::makeFromBoxedFunction<&cast_and_run<Cast::lower>>());
    else if (cast == "lower_first")
      library.impl(qualified.c_str(), CppFunction::makeFromBoxedFunction<&cast_and_run<Cast::lower_first>>());
    else if (cast == "fp32")
      library.impl(qualified.c_str(), CppFunction::makeFromBoxedFunction<&cast_and_run<Cast::fp32>>());
    else
      library.impl(qualified.c_str(), CppFunction::makeFromBoxedFunction<&cast_and_run<Cast::promote>>());
  }
}

}  // namespace emulator
