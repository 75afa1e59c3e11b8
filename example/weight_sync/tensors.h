#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace gdrpc::weights {

struct Tensor {
  std::string name;
  size_t size = 0;
};

// Llama-3.1-8B in bf16, with each tensor's elements divided by `scale` and rounded up. The largest
// come first, so that the end of an update does not wait for one of them to cross every hop.
std::vector<Tensor> LlamaTensors(size_t scale);

size_t TotalSize(const std::vector<Tensor>& tensors);

}  // namespace gdrpc::weights
