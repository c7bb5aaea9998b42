// A collective that is still under way.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "memory.h"

namespace emulator {

using Work = c10::intrusive_ptr<c10d::Work>;

// Until someone waits for it, it holds up every use of its tensors' storages, also through other views.
class CollectiveUnderWay final : public c10d::Work {
 public:
  // `on_wire` works on the host's aliases. `finished` has the card's tensors as its result.
  CollectiveUnderWay(emulator::Work on_wire, emulator::Work finished, std::vector<at::Tensor> tensors)
      : on_wire_(std::move(on_wire)), finished_(std::move(finished)), tensors_(std::move(tensors)) {
    for (const auto& tensor : tensors_) block_of(tensor).collective = on_wire_;
  }

  bool isCompleted() override { return on_wire_->isCompleted(); }

  bool wait(std::chrono::milliseconds = kNoTimeout) override {
    wait_for(*on_wire_);
    for (const auto& tensor : std::exchange(tensors_, {}))
      if (auto& block = block_of(tensor); block.collective == on_wire_) block.collective.reset();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    wait();
    return finished_->getFuture();
  }

 private:
  emulator::Work on_wire_, finished_;
  std::vector<at::Tensor> tensors_;
};

Work under_way(Work on_wire, Work finished, std::vector<at::Tensor> tensors) {
  return c10::make_intrusive<CollectiveUnderWay>(std::move(on_wire), std::move(finished), std::move(tensors));
}

}  // namespace emulator
