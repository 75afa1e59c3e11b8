#pragma once

// Cuts a copy between two IOBufs into batches, each of which is one submission. Internal.

#include <cstddef>
#include <optional>
#include <vector>

#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/copy_kernel.h>
#include <gdrpc/gpu/device_backend.h>
#include <gdrpc/gpu/paged_copy.h>

namespace gdrpc {

struct CopyBatch {
  // A batch takes a few hundred microseconds at most, which bounds how long others wait for it.
  // A byte that crosses the bus costs as much as kBusWeight within the device.
  static constexpr size_t kMaxWeight = 256 * kMiB;
  static constexpr size_t kBusWeight = 16;
  // A longer list is cut, so that the GPU starts on it while the host still expands the rest.
  static constexpr size_t kMaxSegments = 8192;
  static constexpr size_t kTableSize = kMaxSegments + kMaxWeight / kMaxPieceSize;
  static constexpr size_t kBounceSize = kMiB;

  struct Run {
    std::byte* to;
    const std::byte* from;
    size_t size;
  };
  struct PlainCopy {
    Run run;
    DeviceBackend* to_device;  // Both are null unless the copy is between two devices.
    DeviceBackend* from_device;
  };

  // Pinned memory that the owner provides.
  CopyPiece* table = nullptr;
  PageTables* page_tables = nullptr;
  std::byte* bounce = nullptr;

  size_t pieces = 0;
  size_t piece_bytes = 0;
  std::optional<PagedCopy> paged;
  bool crosses_bus = false;
  size_t bounced_bytes = 0;
  std::vector<PlainCopy> plain;
  std::vector<Run> unbounce;  // For the CPU, once the device is done.
};

// The buffers must be equally large, and stay unchanged while the plan is used.
class CopyPlan {
 public:
  CopyPlan(DeviceBackend& device, const IOBuf& destination, const IOBuf& source)
      : device_(device),
        destination_(destination),
        source_(source),
        left_(source.size()),
        to_(destination),
        from_(source) {}
  CopyPlan(const CopyPlan&) = delete;
  CopyPlan& operator=(const CopyPlan&) = delete;

  // Whether a plan can make this copy. If not, it involves another GPU's memory that `device`
  // cannot reach, or only segment by segment, and must be relayed through host memory.
  static bool CanServe(DeviceBackend& device, const IOBuf& destination, const IOBuf& source);

  bool done() const { return left_ == 0; }
  // Describes the next bytes in `batch`. What the CPU must read, it copies here and now.
  void Next(CopyBatch& batch);

 private:
  enum class Access { kDevice, kPeer, kPinned, kPageable };
  struct Side {
    const Block* block = nullptr;
    Access access = Access::kDevice;
    DeviceBackend* owner = nullptr;
  };

  void Enter(Side& side, const Block& block);
  void Seek();
  bool AddPages(CopyBatch& batch);
  size_t DirectWeight() const;
  void AddDirect(CopyBatch& batch);
  void AddPeerCopy(CopyBatch& batch);
  void AddOnHost(CopyBatch& batch);
  void Emit(CopyBatch& batch, CopyBatch::Run run, size_t weight);

  DeviceBackend& device_;
  const IOBuf& destination_;
  const IOBuf& source_;
  size_t left_;
  // Once a page list has been met, the cursors run over these, which Seek trims.
  IOBuf to_rest_;
  IOBuf from_rest_;
  // It grows from batch to batch, so that the GPU starts while the host still copies the tables.
  size_t pages_per_batch_ = PageTables::kPages / 8;
  SegmentCursor to_;
  SegmentCursor from_;
  Side to_side_;
  Side from_side_;
  // What is left of the current batch.
  size_t weight_left_ = 0;
  size_t segments_left_ = 0;
  size_t host_bytes_left_ = 0;
};

}  // namespace gdrpc
