// A card computes int64 in 32 bits, and wraps or saturates without a word. The emulator raises in its place.
#pragma once

#include <ATen/ops/aminmax.h>

#include "values.h"

namespace emulator {

bool native_int64 = true;

bool fits_int32(int64_t number) { return number >= INT32_MIN && number <= INT32_MAX; }

// A number of an int64 tensor that 32 bits cannot hold, if it has one.
std::optional<int64_t> past_int32(const at::Tensor& host) {
  if (host.scalar_type() != c10::kLong || !host.numel()) return std::nullopt;
  const auto [least, most] = at::aminmax(host);
  for (const int64_t end : {most.item<int64_t>(), least.item<int64_t>()})
    if (!fits_int32(end)) return end;
  return std::nullopt;
}

void refuse_past_int32(const c10::FunctionSchema& schema, const char* verb, const at::Tensor& host) {
  const auto number = past_int32(host);
  TORCH_CHECK(!number, "A card computes int64 in 32 bits, and would wrap around at 2**31 where `", base_name(schema),
              "` ", verb, " ", *number,
              ". Keep such numbers on the host, in a Python int or a CPU tensor, or use float32.");
}

std::string_view without_foreach(std::string_view name) {
  return name.starts_with("_foreach_") ? name.substr(sizeof("_foreach_") - 1) : name;
}

// These go wrong by a large operand even where the result is small. Sums and products do not, being right modulo 2**32.
bool needs_small_operands(const c10::FunctionSchema& schema) {
  static const Names names{"div",    "floor_divide", "remainder", "fmod",   "abs",       "max",       "min",
                           "amax",   "amin",         "aminmax",   "argmax", "argmin",    "maximum",   "minimum",
                           "sort",   "topk",         "clamp",     "lt",     "clamp_min", "clamp_max", "le",
                           "gt",     "ge",           "__rshift_", "__irshift_", "bitwise_right_shift"};
  return names.count(without_foreach(base_name(schema)));
}

// Copies, `cat` and `==` keep all 64 bits in eager mode.
bool computes_in_32_bits(const c10::FunctionSchema& schema) {
  static const Names names{"add",          "sub",    "rsub",      "mul",        "pow",     "neg",       "sum",
                           "prod",         "cumsum", "cumprod",   "addcmul",    "where",   "index_add", "scatter_add",
                           "index_select", "arange", "__lshift_", "__ilshift_", "bitwise_left_shift"};
  return names.count(without_foreach(base_name(schema))) || needs_small_operands(schema);
}

void refuse_large_operands(const c10::FunctionSchema& schema, const Stack& arguments) {
  if (!needs_small_operands(schema)) return;
  bool becomes_float = base_name(schema) == "div" && argument_named("rounding_mode", schema, arguments).isNone();
  std::vector<at::Tensor> operands;
  for (size_t i = 0; i < arguments.size(); i++) {
    becomes_float |= arguments[i].isDouble();
    if (schema.arguments()[i].is_out()) continue;
    for_tensors(arguments[i], [&](const at::Tensor& tensor) {
      becomes_float |= tensor.is_floating_point();
      if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) operands.push_back(tensor);
    });
  }
  if (!becomes_float)
    for (const auto& operand : operands) refuse_past_int32(schema, "takes", operand);
}

// What no int64 holds, such as an infinity, has no right value. T5 casts one and then discards it.
void saturate_cast(const c10::FunctionSchema& schema, const at::Tensor& to, const at::Tensor& from) {
  const auto numbers = from.to(c10::kDouble).nan_to_num(0);
  to.copy_(numbers.where(numbers.abs().lt(0x1p63), numbers.clamp(INT32_MIN, INT32_MAX)));
  refuse_past_int32(schema, "gives", to);
}

// Other operators may hand on memory that was never written, so their results prove nothing.
void refuse_large_result(const c10::FunctionSchema& schema, const Stack& arguments, const at::Tensor& result) {
  if (result.scalar_type() != c10::kLong) return;
  if (base_name(schema) == "copy" && arguments[1].toTensor().is_floating_point())
    return saturate_cast(schema, result, arguments[1].toTensor());
  const auto is_large = [](const c10::IValue& value) { return value.isInt() && !fits_int32(value.toInt()); };
  const bool stores_large_number = !native_int64 && std::any_of(arguments.begin(), arguments.end(), is_large);
  if (stores_large_number || computes_in_32_bits(schema)) refuse_past_int32(schema, "gives", result);
}

}  // namespace emulator
