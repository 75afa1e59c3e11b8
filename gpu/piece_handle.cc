#include <unistd.h>

#include <cstring>
#include <random>
#include <type_traits>

#include <gdrpc/butil/error.h>
#include <gdrpc/gpu/piece_handle.h>

namespace gdrpc {
namespace {

static_assert(std::has_unique_object_representations_v<PieceHandle>);
static_assert(sizeof(PieceHandle) <= SharedPiece::kMaxHandleSize);

// More than any GPU has, and small enough that no sum overflows.
constexpr uint64_t kLargestExtent = uint64_t{1} << 46;

const char* NameOf(GpuBackend backend) {
  return backend == GpuBackend::kCuda ? "a CUDA" : "an emulated";
}

}  // namespace

uint64_t PieceHandle::ThisProcess() {
  static const uint64_t kSalt = [] {
    std::random_device source;
    return std::uniform_int_distribution<uint64_t>()(source);
  }();
  return kSalt + getpid();
}

SharedPiece PieceHandle::ToPiece(UniqueFd fd) const {
  const bool counted = fd.valid();
  return {std::move(fd), std::string(reinterpret_cast<const char*>(this), sizeof(*this)), size,
          counted};
}

Result<PieceHandle> PieceMapping::Decode(const SharedPiece& piece) const {
  PieceHandle handle{.version = 0};
  if (piece.handle.size() == sizeof(handle)) {
    std::memcpy(&handle, piece.handle.data(), sizeof(handle));
  }
  if (handle.version != PieceHandle::kVersion ||
      (handle.backend != GpuBackend::kCuda && handle.backend != GpuBackend::kEmulated)) {
    return Error(
        Code::kInvalidArgument,
        "a memory handle of {} bytes is not of version {}; run the same gdrpc at both ends",
        piece.handle.size(), PieceHandle::kVersion);
  }
  if (handle.backend != backend_) {
    return Error(Code::kUnsupported, "the memory is on {} device, which {} device cannot map",
                 NameOf(handle.backend), NameOf(backend_));
  }
  const bool legacy = handle.ipc != decltype(handle.ipc){};
  if (legacy == piece.fd.valid()) {
    return Error(Code::kInvalidArgument, "a {} memory handle came {} a descriptor",
                 legacy ? "legacy" : "VMM", legacy ? "with" : "without");
  }
  const size_t left = size_ - added_;
  const bool inside = size_ <= kLargestExtent && handle.extent <= kLargestExtent &&
                      handle.offset < handle.extent &&
                      handle.size <= handle.extent - handle.offset && handle.size != 0 &&
                      handle.size == piece.size && handle.size <= left;
  const bool follows = added_ == 0 || (!legacy && handle.offset == 0 && handle.gpu == gpu_);
  const bool leads =
      handle.size == left || (!legacy && handle.offset + handle.size == handle.extent);
  if (!inside || !follows || !leads) {
    return Error(Code::kInvalidArgument,
                 "a piece of {} bytes, at offset {} of {}, does not fit after {} of a range's {}",
                 piece.size, handle.offset, handle.extent, added_, size_);
  }
  return handle;
}

Status PieceMapping::Add(const SharedPiece& piece) {
  if (std::exchange(failed_, true)) {
    return Error(Code::kInvalidArgument, "an earlier piece of the mapping failed");
  }
  GDRPC_ASSIGN_OR_RETURN(const PieceHandle handle, Decode(piece));
  GDRPC_RETURN_IF_ERROR(Take(handle, piece.fd.get()));
  gpu_ = handle.gpu;
  added_ += handle.size;
  if (added_ == size_) {
    GDRPC_ASSIGN_OR_RETURN(data_, Finish());
  }
  failed_ = false;
  return {};
}

}  // namespace gdrpc
