// Reads an operator's arguments and results.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_set>

namespace emulator {

using Stack = std::vector<c10::IValue>;
using Names = std::unordered_set<std::string_view>;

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

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// "add" for every overload of aten::add and aten::add_.
std::string_view base_name(const c10::FunctionSchema& schema) {
  std::string_view name = schema.name();
  name.remove_prefix(name.rfind(':') + 1);
  if (name.back() == '_') name.remove_suffix(1);
  return name;
}

// None if this overload has no such argument.
c10::IValue argument_named(const char* name, const c10::FunctionSchema& schema, const Stack& arguments) {
  const auto index = schema.argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

}  // namespace emulator
