#pragma once

// What a SharedPiece's handle holds, and the checks that every backend makes on it. Internal.

#include <array>
#include <cstdint>

#include <gdrpc/gpu/options.h>
#include <gdrpc/gpu/shared_memory.h>

namespace gdrpc {

// It crosses as raw bytes, since both ends are on one machine.
struct PieceHandle {
  using Uuid = std::array<char, 16>;
  static constexpr uint32_t kVersion = 1;

  // Differs between any two processes, also across a fork or PID namespaces.
  static uint64_t ThisProcess();
  // With no descriptor, the piece is a legacy one.
  SharedPiece ToPiece(UniqueFd fd) const;

  uint32_t version = kVersion;
  GpuBackend backend = GpuBackend::kNone;
  Uuid gpu{};
  uint64_t process = ThisProcess();
  uint64_t base = 0;    // Where the exporter has the VMM mapping, or the legacy allocation,
  uint64_t extent = 0;  // and its size.
  uint64_t offset = 0;  // From there to the piece.
  uint64_t size = 0;
  std::array<char, 64> ipc{};  // All zero for VMM.
};

// Passes on only pieces that are well formed and adjoin: one legacy piece, or any number of VMM
// pieces of one GPU. Whether the memory is as large as they claim is for the backend to find out.
class PieceMapping : public Mapping {
 public:
  PieceMapping(GpuBackend backend, size_t size) : backend_(backend), size_(size) {}

  Status Add(const SharedPiece& piece) final;
  std::byte* data() const final { return data_; }

 protected:
  size_t size() const { return size_; }
  size_t added() const { return added_; }

  // `fd` is negative for a legacy piece.
  virtual Status Take(const PieceHandle& handle, int fd) = 0;
  // Follows the last piece, and gives the first one's address.
  virtual Result<std::byte*> Finish() = 0;

 private:
  Result<PieceHandle> Decode(const SharedPiece& piece) const;

  const GpuBackend backend_;
  const size_t size_;
  size_t added_ = 0;
  bool failed_ = false;
  PieceHandle::Uuid gpu_{};
  std::byte* data_ = nullptr;
};

}  // namespace gdrpc
