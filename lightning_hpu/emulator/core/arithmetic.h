// Runs CPU kernels with the card's number formats.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "faults.h"
#include "integers.h"

namespace emulator {

// Host work is part of a card kernel: autograd, CPU autocast and the JIT's tracer must not see it.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset | c10::DispatchKeySet(c10::DispatchKey::Tracer)};
};

// The card keeps float64 as float32 and, without native support, int64 as int32.
void narrow(const at::Tensor& host) {
  if (host.scalar_type() == c10::kDouble) host.copy_(host.to(c10::kFloat));
  if (host.scalar_type() == c10::kLong && !native_int64) host.copy_(host.to(c10::kInt));
}

// The 16-bit type of a product's operands. Mixed types give none, so that the kernel refuses them.
std::optional<c10::ScalarType> short_product_type(const c10::FunctionSchema& schema, const Stack& arguments) {
  static const Names products{"mm", "addmm", "bmm", "baddbmm",      "addbmm",
                              "mv", "addmv", "dot", "_convolution", "convolution_backward"};
  if (!products.count(base_name(schema)) || schema.is_mutable()) return std::nullopt;
  const auto type = arguments.front().toTensor().scalar_type();
  bool uniform = type == c10::kBFloat16 || type == c10::kHalf;
  for (const auto& argument : arguments)
    for_tensors(argument, [&](const at::Tensor& tensor) { uniform &= tensor.scalar_type() == type; });
  return uniform ? std::optional(type) : std::nullopt;
}

void convert_all(Stack& values, c10::ScalarType type) {
  for (auto& value : values) value = map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(type); });
}

Stack compute(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& schema = op.schema();
  Stack stack = arguments;
  // The card accumulates in float32 and rounds once. That is also many times faster on most CPUs.
  const auto short_type = short_product_type(schema, arguments);
  if (short_type) convert_all(stack, c10::kFloat);
  refuse_large_operands(schema, arguments);
  approximate_gelu(schema, stack);
  drop_nans(schema, stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (short_type) convert_all(stack, *short_type);
  refuse_int64_gather(schema, arguments);
  point_past_the_end(schema, arguments, stack);
  close_open_bound(schema, arguments, stack);
  const auto narrow_result = [&](const at::Tensor& result) {
    refuse_large_result(schema, arguments, result);
    narrow(result);
  };
  for (const auto& result : stack) for_tensors(result, narrow_result);
  if (stack.empty() && schema.is_mutable()) for_tensors(arguments.front(), narrow_result);  // foreach, in place
  return stack;
}

}  // namespace emulator
