// Where the card's kernels are worse than the CPU's. docs/assumptions.md gives the source of each fault.
#pragma once

#include <strings.h>

#include <limits>

#include "values.h"

namespace emulator {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

bool is_set(const char* variable, bool otherwise) {
  const char* value = std::getenv(variable);
  return value && *value ? !strcmp(value, "1") || !strcasecmp(value, "true") : otherwise;
}

// A later change of the variable may come too late, so here it does.
bool forces_tanh() {
  static const bool forced = is_set("PT_HPU_FORCE_TANH_FOR_GELU", true);
  return forced;
}

void approximate_gelu(const c10::FunctionSchema& schema, Stack& arguments) {
  if (!base_name(schema).starts_with("gelu")) return;
  auto& approximate = arguments[*schema.argumentIndexWithName("approximate")];
  if (forces_tanh() && approximate.toStringRef() == "none") approximate = "tanh";
}

// The bridge puts float32's largest number in the place of a bound that is left out.
void close_open_bound(const c10::FunctionSchema& schema, const Stack& arguments, const Stack& results) {
  if (!base_name(schema).starts_with("clamp")) return;
  const auto low = argument_named("min", schema, arguments), high = argument_named("max", schema, arguments);
  const at::Tensor result = results.front().toTensor();
  if (result.scalar_type() != c10::kFloat) return;
  if (low.isScalar() && high.isNone()) result.clamp_max_(std::numeric_limits<float>::max());
  if (high.isScalar() && low.isNone()) result.clamp_min_(std::numeric_limits<float>::lowest());
}

// The number that an operator takes a NaN for, so that it never wins.
std::optional<double> stand_in_for_nan(const c10::FunctionSchema& schema, const Stack& arguments) {
  static const Names largest{"max", "amax", "argmax", "maximum", "max_pool2d_with_indices", "max_pool3d_with_indices"};
  static const Names smallest{"min", "amin", "argmin", "minimum", "median"};
  const auto name = base_name(schema);
  if (largest.count(name)) return -kInfinity;
  if (smallest.count(name)) return kInfinity;
  const bool is_norm = (name == "linalg_vector_norm" || name == "norm") && arguments[1].isDouble();
  if (is_norm && std::isinf(arguments[1].toDouble())) return arguments[1].toDouble() > 0 ? 0 : kInfinity;
  if (name == "aminmax") return 0;
  return std::nullopt;
}

void drop_nans(const c10::FunctionSchema& schema, Stack& arguments) {
  const auto stand_in = stand_in_for_nan(schema, arguments);
  const bool clamps = base_name(schema).starts_with("clamp");  // which drops the NaN of a bound
  if (!stand_in && !clamps) return;
  for (size_t i = clamps; i < arguments.size(); i++)
    if (const auto& argument = schema.arguments()[i]; !is_written(argument))
      arguments[i] = map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        if (!tensor.is_floating_point() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
        const double open_bound = argument.name() == "min" ? -kInfinity : kInfinity;
        return tensor.nan_to_num(stand_in.value_or(open_bound), kInfinity, -kInfinity);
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
