// HPU graphs: the recorded operators run again on the recorded buffers, and nothing else does.
#pragma once

#include "arithmetic.h"
#include "trace.h"

namespace emulator {

struct RecordedOperator {
  c10::OperatorHandle op;
  Stack arguments, results;           // host aliases
  std::vector<c10::Storage> buffers;  // keeps the card memory counted as in use
};
using Graph = std::vector<RecordedOperator>;

// Never destroyed, like the memory statistics that their buffers report to.
auto& graphs = *new std::unordered_map<int64_t, Graph>;
Graph* capture = nullptr;

void capture_begin(int64_t id) {
  TORCH_CHECK(!capture, "An HPU graph capture is already in progress; captures cannot be nested.");
  trace.flush();
  capture = &(graphs[id] = {});
}

void capture_end() {
  trace.flush();
  capture = nullptr;
}

void destroy_graph(int64_t id) {
  // As in the bridge, destroying any graph ends the capture of another.
  capture = nullptr;
  graphs.erase(id);
}

void replay(int64_t id) {
  TORCH_CHECK(!capture, "An HPU graph cannot be replayed while another is captured.");
  trace.flush();
  counters.flushes += !graphs[id].empty();
  const InsideKernel inside;
  for (const auto& recorded : graphs[id]) {
    std::vector<at::Tensor> fresh;
    for (const auto& result : compute(recorded.op, recorded.arguments))
      for_tensors(result, [&](const at::Tensor& tensor) { fresh.push_back(tensor); });
    auto next = fresh.begin();
    for (const auto& result : recorded.results)
      for_tensors(result, [&](const at::Tensor& buffer) {
        const at::Tensor& value = *next++;
        TORCH_CHECK(value.sizes() == buffer.sizes(), "HPU graphs need static shapes, but ", recorded.op.schema().name(),
                    " was captured with a result of shape ", buffer.sizes(), " and now gives ", value.sizes(), ".");
        if (!value.is_same(buffer)) buffer.copy_(value);
      });
  }
}

}  // namespace emulator
