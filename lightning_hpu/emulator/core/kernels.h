// The two kernels behind every operator: one computes, the other copies between host and card.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "fallbacks.h"
#include "faulty_calls.h"
#include "graphs.h"
#include "memory.h"
#include "shapes.h"

namespace emulator {

// The bridge, too, keeps the card's random state in a CPU generator of its own.
at::Generator generator = at::detail::createCPUGenerator(at::detail::getDefaultCPUGenerator().current_seed());

// The bridge reads the source of a large non-blocking upload later, on another thread. Here "later" is as late
// as can be, so that reusing the source too early always shows.
class StagedUploads {
 public:
  static constexpr size_t kFromBytes = 1 << 20;

  void add(at::Tensor to, at::Tensor from) {
    const std::lock_guard lock(mutex_);
    pending_.emplace_back(std::move(to), std::move(from));
  }

  void finish() {
    const InsideKernel inside;
    const std::lock_guard lock(mutex_);
    for (const auto& [to, from] : std::exchange(pending_, {})) narrow(to.copy_(from));
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<at::Tensor, at::Tensor>> pending_;
};
StagedUploads& staged_uploads = *new StagedUploads;

void check_index(c10::Device device) {
  TORCH_CHECK(device.index() <= 0, "There is no ", device, ": a process drives one card, and calls it hpu:0. ",
              "Choose the card with HLS_MODULE_ID.");
}

// The bridge feeds these operators their scalars as tensors. Any other scalar is compiled into the graph.
bool takes_scalars_as_tensors(const c10::FunctionSchema& schema) {
  static const Names names{"add", "sub", "mul", "div", "addcmul", "addcdiv", "fill",
                           "eq",  "ne",  "lt",  "le",  "gt",      "ge",      "xlogy"};
  return names.count(base_name(schema));
}

size_t signature(const c10::FunctionSchema& schema, const Stack& arguments) {
  const bool skip_scalars = takes_scalars_as_tensors(schema);
  size_t seed = c10::get_hash(schema.name(), schema.overload_name());
  for (const auto& argument : arguments)
    if (!(skip_scalars && argument.isScalar())) seed = c10::hash_combine(seed, trace.hash(argument));
  return seed;
}

// The light eager compiler takes 16 nodes, and a foreach call has at least one for each tensor.
Recipe eager_recipe(const c10::FunctionSchema& schema, const Stack& arguments) {
  if (schema.name().starts_with("hpu::sdpa")) return Recipe::kKept;
  if (base_name(schema).starts_with("_foreach_"))
    for (const auto& argument : arguments)
      if (argument.isTensorList() && argument.toListRef().size() > 16) return Recipe::kDropped;
  return Recipe::kLight;
}

// Whether the host needs values from the card: to return them, or to know a shape.
bool makes_host_wait(const c10::OperatorHandle& op, const Stack& arguments) {
  const auto& schema = op.schema();
  if (arguments.size() > 1 && arguments[1].isOptionalTensorList()) {  // indexing
    bool masked = false;
    for_tensors(arguments[1], [&](const at::Tensor& index) { masked |= index.scalar_type() == c10::kBool; });
    return masked;
  }
  if (schema.name() == "aten::repeat_interleave") return arguments.back().isNone();  // output_size
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// One call of an operator: lends card tensors to the CPU kernel and takes the results back.
class Call {
 public:
  explicit Call(const c10::FunctionSchema& schema) : schema_(schema) {}

  c10::IValue lend(const c10::IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) {
      check_index(value.toDevice());
      return c10::Device(c10::kCPU);
    }
    if (value.isNone() && argument.name() == "generator") return generator;
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_hpu()) return lent_.emplace_back(tensor, on_host(tensor)).second;
      const bool scalar_or_index = tensor.dim() == 0 || value.isOptionalTensorList();
      TORCH_CHECK(tensor.is_cpu() && scalar_or_index && !is_written(argument),
                  "Expected all tensors to be on the same device, but found hpu:0 and ", tensor.device(),
                  " (argument '", argument.name(), "' of ", schema_.name(), ").");
      // A graph keeps the value that a host tensor had at capture.
      return capture && !tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor.clone() : tensor;
    });
  }

  Stack take_back(const Stack& results) {
    if (schema_.is_mutable())
      for (const auto& [card, host] : lent_) follow(card, host);
    Stack taken;
    for (const auto& result : results)
      taken.push_back(map_tensors(result, [&](const at::Tensor& tensor) { return to_card(tensor); }));
    return taken;
  }

  std::vector<c10::Storage> buffers() const {
    std::vector<c10::Storage> storages;
    for (const auto& [card, host] : lent_) storages.push_back(card.storage());
    return storages;
  }

 private:
  at::Tensor to_card(const at::Tensor& result) {
    for (const auto& [card, host] : lent_)
      if (result.is_same(host)) return card;
    for (const auto& [card, host] : lent_)
      if (result.has_storage() && result.is_alias_of(host)) return alias(result, card.storage(), c10::DispatchKey::HPU);
    return lent_.emplace_back(adopt(result), result).first;
  }

  const c10::FunctionSchema& schema_;
  c10::SmallVector<std::pair<at::Tensor, at::Tensor>, 8> lent_;  // card tensor, host alias
};

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  acquire();
  staged_uploads.finish();
  const InsideKernel inside;
  const auto& schema = op.schema();
  const Stack given = torch::jit::pop(*stack, schema.arguments().size());
  const size_t hashed = signature(schema, given);
  const bool falls_back = cpu_fallbacks.count(schema, given);

  Call call(schema);
  Stack arguments;
  for (size_t i = 0; i < given.size(); i++) arguments.push_back(call.lend(given[i], schema.arguments()[i]));
  faulty_calls.refuse(schema, given);
  bool is_unknown = shapes_only && has_unknown(given);
  Stack results = shapes_only ? launches.run(op, hashed, arguments, is_unknown) : compute(op, arguments);
  if (!trace.gathering && !shapes_only) mark_cpu_scalars(schema, given);
  Stack taken = call.take_back(results);
  faulty_calls.note_results(schema, taken);
  for (auto& result : taken) {
    if (is_unknown) mark_unknown(result);
    stack->push_back(std::move(result));
  }
  for (size_t i = 0; is_unknown && i < given.size(); i++)
    if (is_written(schema.arguments()[i])) mark_unknown(given[i]);

  // Reading a number launches nothing, and a graph keeps the number that it saw at capture.
  if (schema.name() == "aten::_local_scalar_dense" || falls_back) return trace.wait();
  trace.add(hashed, eager_recipe(schema, given));
  if (makes_host_wait(op, given)) trace.wait();
  if (capture) capture->push_back({op, std::move(arguments), std::move(results), call.buffers()});
}

void download(const at::Tensor& to, const at::Tensor& from) {
  staged_uploads.finish();
  trace.wait();
  counters.downloaded_bytes += from.nbytes();
  if (!(shapes_only && is_large(from))) to.copy_(on_host(from));
}

void upload(const c10::OperatorHandle& copy, const at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  TORCH_CHECK(native_int64 || to.scalar_type() != c10::kLong || !past_int32(from),
              "Error when trying to cast Long to Int: in lazy mode a card holds whole numbers in 32 bits, ",
              "so none beyond 2**31. Keep such numbers on the host.");
  counters.uploaded_bytes += to.nbytes();
  counters.blocking_uploads += !non_blocking;
  if (shapes_only && is_large(from)) return mark_unknown(to);
  const at::Tensor host = on_host(to);
  if (non_blocking && !capture && from.nbytes() >= StagedUploads::kFromBytes) return staged_uploads.add(host, from);
  staged_uploads.finish();
  narrow(host.copy_(from));
  // A replay does not read host memory again.
  if (capture) capture->push_back({copy, {host, host.clone(), false}, {host}, {to.storage()}});
}

void copy(const c10::OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  const at::Tensor to = arguments[0].toTensor(), from = arguments[1].toTensor();
  if (to.is_hpu() && from.is_hpu()) return run_on_host(op, stack);
  acquire();
  const InsideKernel inside;
  to.is_hpu() ? upload(op, to, from, arguments[2].toBool()) : download(to, from);
  torch::jit::drop(*stack, 2);  // leaves `to`, the result
}

}  // namespace emulator
