// Card memory is host memory under another name: every card storage wraps a CPU storage.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "faults.h"
#include "trace.h"

// Declared here, so that the build needs no headers of Python.
extern "C" {
int PyGILState_Check();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace emulator {

const c10::Device kCard(c10::kHPU, 0);
int64_t memory_limit = 0;

// Takes a card for this process, or throws. Defined in device.cpp.
void acquire();

struct MemoryStats {
  std::mutex mutex;
  int64_t in_use = 0, peak = 0, largest = 0, allocations = 0, frees = 0;
};
// Never destroyed: tensors are freed until the process ends.
MemoryStats& memory = *new MemoryStats;

struct Block {
  c10::Storage host;
  int64_t bytes;
  c10::intrusive_ptr<c10d::Work> collective;  // one that is under way on any part of the block
  bool is_unknown = false;                    // see shapes.h
  bool is_from_batch_norm = false;            // which leaves a layout of its own
};

void release(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  const std::lock_guard lock(memory.mutex);
  memory.in_use -= block->bytes;
  memory.frees++;
}

c10::DataPtr claim(const c10::Storage& host) {
  const auto bytes = static_cast<int64_t>(host.nbytes());
  const std::lock_guard lock(memory.mutex);
  memory.in_use += bytes;
  memory.peak = std::max(memory.peak, memory.in_use);
  memory.largest = std::max(memory.largest, bytes);
  memory.allocations++;
  return {host.mutable_data(), new Block{host, bytes}, &release, kCard};
}

struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    acquire();
    TORCH_CHECK_WITH(OutOfMemoryError, memory.in_use + static_cast<int64_t>(bytes) <= memory_limit,
                     "HPU out of memory: asked for ", bytes, " bytes with ", memory.in_use, " of ", memory_limit,
                     " in use.");
    return claim(c10::Storage(c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator(), /*resizable=*/true));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

// A tensor laid out like `like`, on another storage.
at::Tensor alias(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

Block& block_of(const at::Tensor& card) {
  auto* block = card.storage().data_ptr().cast_context<Block>(&release);
  TORCH_CHECK(block, "This hpu tensor has no memory on the card.");
  return *block;
}

// Waits without the GIL. Gloo's threads take it to free a tensor, and start no other collective meanwhile.
void wait_for(c10d::Work& collective) {
  const std::unique_ptr<void, void (*)(void*)> released(PyGILState_Check() ? PyEval_SaveThread() : nullptr,
                                                        PyEval_RestoreThread);
  collective.wait();
}

// The CPU tensor over the same bytes as a card tensor.
at::Tensor on_host(const at::Tensor& card) {
  auto& block = block_of(card);
  if (block.collective) {
    counters.collective_stalls++;
    wait_for(*std::exchange(block.collective, {}));
  }
  return alias(card, block.host, c10::DispatchKey::CPU);
}

// Hands the memory of a fresh CPU result over to the card.
at::Tensor adopt(const at::Tensor& host) {
  TORCH_CHECK_NOT_IMPLEMENTED(host.layout() == c10::kStrided, "The emulated hpu has dense tensors only.");
  refuse_complex(host.scalar_type());
  const auto& bytes = host.storage();
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes.nbytes(), claim(bytes), &allocator, /*resizable=*/true);
  return alias(host, std::move(storage), c10::DispatchKey::HPU);
}

// Catches a card tensor up with its host alias, which a kernel may have resized.
void follow(const at::Tensor& card, const at::Tensor& host) {
  const auto& storage = card.storage();
  if (storage.data() != host.storage().data() || storage.nbytes() != host.storage().nbytes()) {
    storage.set_data_ptr_noswap(claim(host.storage()));
    storage.set_nbytes(host.storage().nbytes());
  }
  if (card.sizes() != host.sizes() || card.strides() != host.strides())
    card.unsafeGetTensorImpl()->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
}

}  // namespace emulator
