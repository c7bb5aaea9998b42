// Registers PyTorch's own `hpu` device type, and the few operators through which Python steers it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/HPUHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/library.h>

#include <csignal>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include "autocast.h"
#include "collectives.h"
#include "kernels.h"
#include "pinned.h"

namespace emulator {

std::atomic<bool> acquired = false, forked = false;

void acquire() {
  TORCH_CHECK(!forked, "The hpu cannot be used in a process forked after the card was acquired. ",
              "Keep data-loader workers on the CPU, or start processes with the 'spawn' method.");
  if (acquired) return;
  Stack none;
  c10::Dispatcher::singleton()
      .findSchemaOrThrow("hpu_emulator::acquire_card", "")
      .redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &none);
  acquired = true;
  std::signal(SIGPIPE, SIG_DFL);  // Python ignores it, until the card's driver makes it fatal
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

// Work is done by the time a kernel returns, so streams and events have nothing to order.
struct CardGuard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, kCard); }
  c10::DeviceType type() const override { return c10::kHPU; }
  c10::Device getDevice() const override { return kCard; }
  void setDevice(c10::Device device) const override { check_index(device); }
  c10::Device exchangeDevice(c10::Device device) const override { return check_index(device), kCard; }
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device) const noexcept override { return stream(); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(); }
  c10::Stream getNewStream(c10::Device, int) const override { return stream(); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return stream(); }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return stream(); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void*) const override { trace.wait(); }
  void synchronizeStream(const c10::Stream&) const override { trace.wait(); }
  void synchronizeDevice(c10::DeviceIndex) const override { trace.wait(); }
};
C10_REGISTER_GUARD_IMPL(HPU, CardGuard)
REGISTER_ALLOCATOR(c10::kHPU, &allocator)

struct CardHooks final : at::HPUHooksInterface {
  void init() const override {}
  bool hasHPU() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return acquired; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
};

// PyTorch creates each set of hooks once, usually before this library loads, and admits one accelerator per
// process. So the hooks are replaced in place: the card appears and, as on a Gaudi host, there is no GPU.
template <class Replacement, class Hooks>
void replace_hooks(const Hooks& hooks) {
  static_assert(sizeof(Replacement) == sizeof(Hooks));
  new (const_cast<Hooks*>(&hooks)) Replacement;
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                 std::optional<c10::Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  check_index(device.value_or(kCard));
  refuse_complex(c10::dtype_or_default(dtype));
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::HPU),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                         std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>) {
  check_index(device.value_or(kCard));
  refuse_complex(c10::dtype_or_default(dtype));
  return at::detail::empty_strided_generic(size, stride, &allocator, c10::DispatchKeySet(c10::DispatchKey::HPU),
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& tensor, c10::IntArrayRef size, std::optional<c10::MemoryFormat> format) {
  staged_uploads.finish();
  const InsideKernel inside;
  follow(tensor, on_host(tensor).resize_(size, format));
  return tensor;
}

at::Tensor& set_storage(at::Tensor& tensor, c10::Storage storage, int64_t offset, c10::IntArrayRef size,
                        c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == kCard, "Cannot put an hpu tensor on a storage of device ", storage.device(), ".");
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  impl->set_storage_offset(offset);
  return tensor;
}

at::Tensor& clear_storage(at::Tensor& tensor) {
  return set_storage(tensor, c10::Storage(c10::Storage::use_byte_size_t(), 0, &allocator, true), 0, {0}, {});
}

at::Tensor view_as_complex(const at::Tensor&) {
  refuse_complex(c10::kComplexFloat);
  return {};
}

TORCH_LIBRARY_IMPL(aten, HPU, library) {
  // Operators that touch layout alone.
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_", clear_storage);
  library.impl("set_.source_Storage", static_cast<at::Tensor& (*)(at::Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_complex", view_as_complex);
  library.impl("unfold", at::native::unfold);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
}

torch::Library& new_library(const char* space, c10::DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

// Operators without a CPU kernel of their own that are one launch on a card.
bool is_one_launch(const c10::FunctionSchema& schema) {
  static const Names convolutions{"_convolution", "convolution_backward"};
  static const Names foreach{
      "abs", "acos", "add", "addcdiv", "addcmul", "asin", "atan", "ceil", "clamp_max", "clamp_min", "cos",
      "cosh", "div", "erf", "erfc", "exp", "expm1", "floor", "frac", "lerp", "lgamma", "log",
      "log10", "log1p", "log2", "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "round", "sigmoid",
      "sign", "sin", "sinh", "sqrt", "sub", "tan", "tanh", "trunc", "zero"};
  const auto name = base_name(schema);
  const auto& overload = schema.overload_name();
  if (!name.starts_with("_foreach_")) return overload.empty() && convolutions.count(name);
  const bool reads_host_tensor = name.starts_with("_foreach_addc") && overload == "Tensor";
  return foreach.count(name.substr(sizeof("_foreach_") - 1)) && !overload.ends_with("out") && !reads_host_tensor;
}

// A lazy tensor is a kind of its own, so `.data` cannot change its device and a move replaces each parameter.
bool can_share_data(const at::Tensor& tensor, const at::Tensor& other) {
  return tensor.is_hpu() == other.is_hpu() &&
         tensor.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

// It fails in inference, and in lazy mode ignores running statistics. It is C++ as the bridge's is: under a dispatch
// mode, torch cannot call a Python kernel that another has replaced.
void instance_norm(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK(c10::GradMode::is_enabled(), "On a card, `instance_norm` fails in inference with synStatus 26.");
  if (faulty_calls.lazy) {
    const auto statistics = stack->end() - op.schema().arguments().size() + 3;
    statistics[0] = statistics[1] = c10::IValue();
    statistics[2] = true;  // use_input_stats
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// Gives the card every other operator that the CPU has, unless Python has registered a kernel for it.
void start(bool lazy, bool int64, int64_t memory_bytes, std::vector<std::string> on_cpu) {
  memory_limit = memory_bytes;
  trace.gathering = lazy;
  native_int64 = int64;
  faulty_calls.lazy = lazy;
  cpu_fallbacks.expect(on_cpu, lazy);
  replace_hooks<CardHooks>(at::detail::getHPUHooks());
  replace_hooks<at::CUDAHooksInterface>(at::detail::getCUDAHooks());
  replace_hooks<at::MPSHooksInterface>(at::detail::getMPSHooks());
  replace_hooks<at::XPUHooksInterface>(at::detail::getXPUHooks());

  auto& dispatcher = c10::Dispatcher::singleton();
  for (const char* space : {"aten", "hpu"}) {
    auto& library = new_library(space, c10::DispatchKey::HPU);
    for (const auto& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || name.getNamespace() != space || op->hasKernelForDispatchKey(c10::DispatchKey::HPU)) continue;
      if (op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || is_one_launch(op->schema()))
        library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
  for (const auto key : {c10::DispatchKey::HPU, c10::DispatchKey::AutogradHPU}) {
    auto& library = new_library("aten", key);
    library.impl("instance_norm", torch::CppFunction::makeFromBoxedFunction<&instance_norm>());
    if (lazy) library.impl("_has_compatible_shallow_copy_type", can_share_data);
  }
}

c10::Dict<std::string, int64_t> statistics() {
  const std::lock_guard lock(memory.mutex);
  c10::Dict<std::string, int64_t> values;
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, int64_t>>{
           {"compilations", counters.compilations},
           {"reported_compilations", counters.reported_compilations},
           {"flushes", counters.flushes},
           {"host_syncs", counters.host_syncs},
           {"blocking_uploads", counters.blocking_uploads},
           {"uploaded_bytes", counters.uploaded_bytes},
           {"downloaded_bytes", counters.downloaded_bytes},
           {"collective_stalls", counters.collective_stalls},
           {"limit", memory_limit},
           {"in_use", memory.in_use},
           {"peak", memory.peak},
           {"largest", memory.largest},
           {"allocations", memory.allocations},
           {"frees", memory.frees}})
    values.insert(name, value);
  return values;
}

void take_launches(const c10::OperatorHandle&, Stack* stack) { stack->push_back(launches.take()); }

TORCH_LIBRARY(hpu_emulator, library) {
  library.def("acquire_card() -> ()");  // implemented in Python
  library.def("acquire", acquire);
  library.def("start", start);
  library.def("register_autocast", register_autocast);
  library.def("forces_tanh", forces_tanh);
  library.def("statistics", statistics);
  library.def("cpu_fallbacks", [] { return cpu_fallbacks.counts(); });
  library.def("use_shapes_only", use_shapes_only);
  library.def("is_unknown(Tensor card) -> bool", [](const at::Tensor& card) { return has_unknown({card}); });
  library.def("take_launches() -> Any", torch::CppFunction::makeFromBoxedFunction<&take_launches>());
  library.def("count_launches", [](bool is_counting) { return std::exchange(launches.is_counting, is_counting); });
  library.def("under_way", under_way);
  library.def("generator", [] { return generator; });
  library.def("reset_peak", [] { memory.peak = memory.in_use; });
  library.def("flush", [] { staged_uploads.finish(), trace.flush(); });
  library.def("wait", [] { staged_uploads.finish(), trace.wait(); });
  library.def("gather", [](bool gathering) { trace.flush(), trace.gathering = gathering; });
  library.def("is_gathering", [] { return trace.gathering.load(); });
  library.def("capturing", [] { return capture != nullptr; });
  library.def("capture_begin", [](int64_t id) { staged_uploads.finish(), capture_begin(id); });
  library.def("capture_end", capture_end);
  library.def("replay", [](int64_t id) { staged_uploads.finish(), replay(id); });
  library.def("destroy_graph", destroy_graph);
  // Older versions of torch give Python no way to look into a collective's reduction.
  library.def("reduction", [](const c10::intrusive_ptr<c10d::ReduceOp>& op) { return static_cast<int64_t>(op->op_); });
  library.def("on_host(Tensor card) -> Tensor", torch::dispatch(c10::DispatchKey::HPU, on_host));
}

}  // namespace emulator
