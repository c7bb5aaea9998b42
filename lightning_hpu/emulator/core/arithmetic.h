// Runs CPU kernels with the card's number formats.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <unordered_set>

namespace emulator {

using Stack = std::vector<c10::IValue>;

bool native_int64 = true;

template <class Visit>
void for_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) for_tensors(item, visit);
}

template <class Convert>
c10::IValue map_tensors(const c10::IValue& value, const Convert& convert) {
  if (value.isTensor() && value.toTensor().defined()) return convert(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList converted(value.toList().elementType());
  for (const auto& item : value.toListRef()) converted.push_back(map_tensors(item, convert));
  return converted;
}

// Host work is part of a card kernel: autograd and CPU autocast must not see it.
struct InsideKernel {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset};
};

// The card keeps float64 as float32 and, without native support, int64 as int32.
void narrow(const at::Tensor& host) {
  if (host.scalar_type() == c10::kDouble) host.copy_(host.to(c10::kFloat));
  if (host.scalar_type() == c10::kLong && !native_int64) host.copy_(host.to(c10::kInt));
}

// The 16-bit type of a product's operands. Mixed types give none, so that the kernel refuses them.
std::optional<c10::ScalarType> short_product_type(const c10::FunctionSchema& schema, const Stack& arguments) {
  static const std::unordered_set<std::string> products{
      "aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm",     "aten::addbmm",
      "aten::mv", "aten::addmv", "aten::dot", "aten::convolution", "aten::convolution_backward"};
  if (!products.count(schema.name()) || schema.is_mutable()) return std::nullopt;
  const auto type = arguments.front().toTensor().scalar_type();
  bool uniform = type == c10::kBFloat16 || type == c10::kHalf;
  for (const auto& argument : arguments)
    for_tensors(argument, [&](const at::Tensor& tensor) { uniform &= tensor.scalar_type() == type; });
  return uniform ? std::optional(type) : std::nullopt;
}

void convert_all(Stack& values, c10::ScalarType type) {
  for (auto& value : values) value = map_tensors(value, [&](const at::Tensor& tensor) { return tensor.to(type); });
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

Stack compute(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& schema = op.schema();
  Stack stack = arguments;
  // The card accumulates in float32 and rounds once. That is also many times faster on most CPUs.
  const auto short_type = short_product_type(schema, arguments);
  if (short_type) convert_all(stack, c10::kFloat);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  if (short_type) convert_all(stack, *short_type);
  for (const auto& result : stack) for_tensors(result, narrow);
  return stack;
}

}  // namespace emulator
