#include <xxhash.h>

#include <algorithm>

#include <gdrpc/example/weight_sync/model.h>

namespace gdrpc::weights {

Result<Model> Model::Allocate(const Node& node, const std::vector<Tensor>& tensors) {
  std::vector<size_t> sizes(tensors.size());
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] = tensors[i].size;
  Model model;
  model.tensors_ = tensors;
  GDRPC_ASSIGN_OR_RETURN(model.memory_, OwnMemory::Allocate(node, sizes));
  GDRPC_ASSIGN_OR_RETURN(model.registration_, node.runtime->Register(model.memory_.ranges()));
  GDRPC_ASSIGN_OR_RETURN(model.stream_, ComputeStream::Create(node));
  for (const MemoryRange& range : model.memory_.ranges()) {
    GDRPC_RETURN_IF_ERROR(model.stream_.Fill(range.data, 0, range.size));
  }
  GDRPC_RETURN_IF_ERROR(model.stream_.Synchronize());
  return model;
}

// The CPU cannot read a GPU's memory, so that is brought over a piece at a time. Each piece's hash
// seeds the next, in host memory too, so that the two kinds of memory agree.
Result<uint64_t> Model::Checksum(size_t index) const {
  constexpr size_t kPieceSize = kMiB;
  GDRPC_ASSIGN_OR_RETURN(const IOBuf bytes, Bytes(index));
  std::vector<std::byte> copy(bytes.has_device_memory() ? std::min(bytes.size(), kPieceSize) : 0);
  uint64_t hash = 0;
  for (size_t offset = 0; offset < bytes.size(); offset += kPieceSize) {
    const size_t size = std::min(bytes.size() - offset, kPieceSize);
    if (!copy.empty()) GDRPC_RETURN_IF_ERROR(bytes.copy_to(copy.data(), size, offset));
    hash =
        XXH3_64bits_withSeed(copy.empty() ? memory_.data(index) + offset : copy.data(), size, hash);
  }
  return hash;
}

}  // namespace gdrpc::weights
