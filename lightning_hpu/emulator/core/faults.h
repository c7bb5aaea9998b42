// Where the card's kernels are worse than the CPU's. docs/assumptions.md gives the source of each fault.
#pragma once

#include <ATen/ops/aminmax.h>

#include <limits>

#include "values.h"

namespace emulator {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool exceeds_int32(const at::Tensor& host) {
  if (host.scalar_type() != c10::kLong || !host.numel()) return false;
  const auto [least, most] = at::aminmax(host);
  return least.item<int64_t>() < INT32_MIN || most.item<int64_t>() > INT32_MAX;
}

// Whether the card works this out in 32 bits, where it wraps without a word. Copies and comparisons keep all 64.
bool computes_in_32_bits(const c10::FunctionSchema& schema) {
  static const Names names{"add",  "sub",    "rsub",    "mul",     "div",    "floor_divide", "remainder", "fmod", "pow",
                           "neg",  "abs",    "sum",     "prod",    "cumsum", "cumprod",      "max",       "min",  "amax",
                           "amin", "argmax", "maximum", "minimum", "argmin", "sort",         "topk",      "where"};
  return names.count(base_name(schema));
}

void wrap_integers(const c10::FunctionSchema& schema, Stack& arguments) {
  for (size_t i = 0; i < arguments.size(); i++)
    if (!is_written(schema.arguments()[i]))
      arguments[i] = map_tensors(arguments[i], [](const at::Tensor& tensor) {
        const bool is_python_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
        return !is_python_number && exceeds_int32(tensor) ? tensor.to(c10::kInt).to(c10::kLong) : tensor;
      });
}

// The number that an operator takes a NaN for, so that it never wins.
std::optional<double> stand_in_for_nan(const c10::FunctionSchema& schema, const Stack& arguments) {
  static const Names largest{"max", "amax", "maximum", "max_pool2d_with_indices", "max_pool3d_with_indices"};
  static const Names smallest{"min", "amin", "minimum"};
  const auto name = base_name(schema);
  if (largest.count(name)) return -kInfinity;
  if (smallest.count(name)) return kInfinity;
  const bool is_norm = (name == "linalg_vector_norm" || name == "norm") && arguments[1].isDouble();
  if (is_norm && arguments[1].toDouble() == kInfinity) return 0;
  return std::nullopt;
}

void drop_nans(const c10::FunctionSchema& schema, Stack& arguments) {
  const auto stand_in = stand_in_for_nan(schema, arguments);
  if (!stand_in) return;
  for (size_t i = 0; i < arguments.size(); i++)
    if (!is_written(schema.arguments()[i]))
      arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        return tensor.is_floating_point() ? tensor.nan_to_num(*stand_in, kInfinity, -kInfinity) : tensor;
      });
}

// The card pads rows with infinities, and cannot tell a row's own from those.
void point_past_the_end(const c10::FunctionSchema& schema, const Stack& arguments, const Stack& results) {
  static const Names choosing{"sort", "topk", "argmax", "argmin"};
  const auto name = base_name(schema);
  if (!choosing.count(name)) return;
  const at::Tensor input = arguments.front().toTensor(), indices = results.back().toTensor();
  const auto stable = argument_named("stable", schema, arguments), dim = argument_named("dim", schema, arguments);
  if (!input.is_floating_point() || !input.dim() || (stable.isBool() && stable.toBool())) return;
  const int64_t end = dim.isNone() ? input.numel() : input.size(dim.toInt());
  if (results.size() == 2) {
    indices.masked_fill_(results.front().toTensor().isinf(), end);
  } else if (input.element_size() == 2) {
    const auto is_padding = input.eq(name == "argmax" ? -kInfinity : kInfinity);
    indices.masked_fill_((dim.isNone() ? is_padding.all() : is_padding.all(dim.toInt())).view_as(indices), end);
  }
}

void refuse_int64_gather(const c10::FunctionSchema& schema, const Stack& arguments) {
  TORCH_CHECK(base_name(schema) != "gather" || arguments.front().toTensor().scalar_type() != c10::kLong,
              "Graph compile failed. synStatus 26 [Generic failure]. A card cannot gather int64 data.");
}

void refuse_complex(c10::ScalarType type) {
  TORCH_CHECK(!c10::isComplexType(type),
              "Complex datatype is not supported on HPU device. Keep real and imaginary parts in real tensors.");
}

}  // namespace emulator
