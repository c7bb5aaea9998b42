// Calls that a card gets wrong or cannot run, and for which the emulator raises. docs/assumptions.md has the sources.
#pragma once

#include <bit>

#include "memory.h"

namespace emulator {

class FaultyCalls {
 public:
  bool lazy = false;

  // The arguments are the card's own tensors.
  void refuse(const c10::FunctionSchema& schema, const Stack& arguments) {
    const auto name = base_name(schema);
    const auto named = [&](const char* argument) { return argument_named(argument, schema, arguments); };
    if (name == "roll" && !lazy) check_roll(named("self").toTensor(), named("shifts"), named("dims"));
    if (name == "upsample_linear1d")
      check_linear(named("self").toTensor(), named("output_size"), named("align_corners"));
    if (name == "upsample_nearest1d" || name == "_upsample_nearest_exact1d")
      TORCH_CHECK(!block_of(named("self").toTensor()).is_from_batch_norm,
                  "On a card, nearest upsampling in one dimension fails on the result of a batch norm.");
    if (name == "max_pool2d_with_indices") check_pool(named("self").toTensor(), named("kernel_size"), named("padding"));
    if (lazy && name == "_convolution") check_convolution(named("input").toTensor(), named("weight").toTensor());
    if (lazy && name == "_index_put_impl") check_put(named("indices"));
    if (lazy && name == "exponential" && !named("generator").isNone())
      TORCH_CHECK(!is_set("PT_HPU_ENABLE_LAZY_COLLECTIVES", false),
                  "On a card, `exponential_` with a generator crashes under lazy collectives. Draw on the host.");
  }

  void note_results(const c10::FunctionSchema& schema, const Stack& results) {
    if (base_name(schema).find("native_batch_norm") == std::string_view::npos || results.empty()) return;
    for_tensors(results.front(), [](const at::Tensor& result) { block_of(result).is_from_batch_norm = true; });
  }

 private:
  static void check_roll(const at::Tensor& x, const c10::IValue& shift_list, const c10::IValue& dim_list) {
    const auto shifts = shift_list.toIntVector(), dims = dim_list.toIntVector();
    for (size_t i = 0; !x.is_contiguous() && i < std::min(shifts.size(), dims.size()); i++)
      TORCH_CHECK(shifts[i] % x.size(dims[i]),
                  "On a card, `roll` of a strided tensor by a multiple of its size reads the wrong elements.");
  }

  static void check_linear(const at::Tensor& x, const c10::IValue& size, const c10::IValue& align_corners) {
    if (x.dim() != 3 || size.toIntVector().size() != 1) return;
    const auto [less, more] = std::minmax({x.size(2), size.toIntVector()[0]});
    if (less <= 0) return;
    TORCH_CHECK(!align_corners.toBool() && more % less == 0 && std::has_single_bit<uint64_t>(more / less),
                "On a card, linear upsampling in one dimension drifts, unless it is by a power of two.");
  }

  // Pooling in one dimension comes as that of a single row.
  static void check_pool(const at::Tensor& x, const c10::IValue& kernel_list, const c10::IValue& padding_list) {
    const auto kernel = kernel_list.toIntVector(), padding = padding_list.toIntVector();
    if (x.dim() < 3 || x.size(-2) != 1 || kernel.size() != 2 || kernel[0] != 1 || padding.empty()) return;
    TORCH_CHECK(kernel[1] <= x.size(-1) + 2 * padding.back(),
                "On a card, `max_pool1d` with a window wider than its input fails with synStatus 26.");
  }

  static void check_convolution(const at::Tensor& x, const at::Tensor& weight) {
    if (x.dim() != weight.dim()) return;
    bool fills_input = x.dim() == 4;
    for (int64_t dim = 2; dim < x.dim(); dim++) {
      const int64_t width = weight.size(dim), length = x.size(dim);
      fills_input &= width >= 44 && length < 2 * width;
      const bool is_wrong = width > 128 && width < 256 && length > 256 && length < 2 * width;
      TORCH_CHECK(!(is_wrong && x.requires_grad()), "On a card, in lazy mode, a kernel of ", width, " over ", length,
                  " gives a wrong gradient of the input. Split it, or use eager mode.");
    }
    TORCH_CHECK(!fills_input, "On a card, in lazy mode, a kernel of ", weight.sizes().slice(2), " over ",
                x.sizes().slice(2), " can stop the card. Split it, or use eager mode.");
  }

  void check_put(const c10::IValue& indices) {
    bool is_masked = false;
    for_tensors(indices, [&](const at::Tensor& index) { is_masked |= index.scalar_type() == c10::kBool; });
    if (!is_masked) graph_with_put_ = counters.flushes;
    TORCH_CHECK(!is_masked || graph_with_put_ != counters.flushes,
                "On a card, in lazy mode, a graph that assigns both by index and by a boolean mask fails to launch.");
  }

  int64_t graph_with_put_ = -1;
} faulty_calls;

// The bridge marks a CPU scalar as a Python number, for good. PyTorch can then no longer hand it to Python code.
void mark_cpu_scalars(const c10::FunctionSchema& schema, const Stack& arguments) {
  if (base_name(schema) == "masked_fill") return;
  for (const auto& argument : arguments)
    if (argument.isTensor())
      for_tensors(argument, [](const at::Tensor& tensor) {
        if (tensor.is_cpu() && !tensor.dim()) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
      });
}

}  // namespace emulator
