#include <algorithm>

#include <fmt/core.h>

#include <gdrpc/example/weight_sync/tensors.h>

namespace gdrpc::weights {

std::vector<Tensor> LlamaTensors(size_t scale) {
  constexpr size_t kLayers = 32;
  constexpr size_t kVocabulary = 128256;
  constexpr size_t kHidden = 4096;
  constexpr size_t kKeyValue = 1024;
  constexpr size_t kIntermediate = 14336;
  constexpr size_t kElementSize = 2;

  std::vector<Tensor> tensors;
  const auto add = [&](const std::string& module, size_t elements) {
    tensors.push_back({module + ".weight", (elements + scale - 1) / scale * kElementSize});
  };
  add("model.embed_tokens", kVocabulary * kHidden);
  for (size_t index = 0; index < kLayers; ++index) {
    const std::string layer = fmt::format("model.layers.{}.", index);
    add(layer + "input_layernorm", kHidden);
    add(layer + "self_attn.q_proj", kHidden * kHidden);
    add(layer + "self_attn.k_proj", kKeyValue * kHidden);
    add(layer + "self_attn.v_proj", kKeyValue * kHidden);
    add(layer + "self_attn.o_proj", kHidden * kHidden);
    add(layer + "post_attention_layernorm", kHidden);
    add(layer + "mlp.gate_proj", kIntermediate * kHidden);
    add(layer + "mlp.up_proj", kIntermediate * kHidden);
    add(layer + "mlp.down_proj", kHidden * kIntermediate);
  }
  add("model.norm", kHidden);
  add("lm_head", kVocabulary * kHidden);
  std::stable_sort(tensors.begin(), tensors.end(),
                   [](const Tensor& a, const Tensor& b) { return a.size > b.size; });
  return tensors;
}

size_t TotalSize(const std::vector<Tensor>& tensors) {
  size_t total = 0;
  for (const Tensor& tensor : tensors) total += tensor.size;
  return total;
}

}  // namespace gdrpc::weights
