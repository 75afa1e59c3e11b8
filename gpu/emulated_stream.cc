#include <cstring>
#include <thread>
#include <unordered_set>

#include <fmt/format.h>

#include <gdrpc/butil/error.h>
#include <gdrpc/gpu/copy_kernel.h>
#include <gdrpc/gpu/emulated_memory.h>
#include <gdrpc/gpu/emulated_stream.h>

namespace gdrpc {
namespace {

struct LiveStreams {
  // Never destroyed, since streams may be dropped at process exit.
  static LiveStreams& Get() {
    static auto* live = new LiveStreams;
    return *live;
  }

  std::mutex mutex;
  std::unordered_set<StreamHandle> handles;
};

class EmulatedMark final : public StreamMark {
 public:
  explicit EmulatedMark(const WorkQueue& queue) : reached_(queue.Mark()), id_(queue.id()) {}

  Result<bool> Reached() override { return reached_(); }
  uint64_t stream_id() const override { return id_; }

 private:
  const WorkQueue::Progress reached_;
  const uint64_t id_;
};

// Where the CPU finds the range. `kernel_on` is null for a plain copy, which reaches any memory.
Result<void*> Resolve(const void* address, size_t size, const EmulatedMemory* kernel_on) {
  if (const std::optional<EmulatedMemory::Found> found = EmulatedMemory::Find(address)) {
    if (size <= found->bytes_left && (kernel_on == nullptr || kernel_on == found->memory)) {
      return found->backing;
    }
  } else if (kernel_on == nullptr ? address != nullptr
                                  : EmulatedMemory::PinnedBy(address, size).has_value()) {
    return const_cast<void*>(address);
  }
  return Error(Code::kDeviceFailed,
               "illegal address: {} bytes at {} are not in one allocation that the emulated device "
               "reaches",
               size, fmt::ptr(address));
}

Status Move(const void* to, const void* from, size_t size, const EmulatedMemory* kernel_on) {
  GDRPC_ASSIGN_OR_RETURN(void* target, Resolve(to, size, kernel_on));
  GDRPC_ASSIGN_OR_RETURN(const void* origin, Resolve(from, size, kernel_on));
  std::memmove(target, origin, size);
  return {};
}

template <typename Pieces>
Status MoveAll(const Pieces& pieces, uint32_t count, const EmulatedMemory* kernel_on) {
  for (uint32_t i = 0; i < count; ++i) {
    const CopyPiece piece = pieces.Piece(i);
    GDRPC_RETURN_IF_ERROR(Move(reinterpret_cast<void*>(piece.to),
                               reinterpret_cast<void*>(piece.from), piece.size, kernel_on));
  }
  return {};
}

}  // namespace

EmulatedStream::EmulatedStream(std::shared_ptr<DeviceBackend> device, const EmulatedMemory& memory,
                               CopyFaults& faults)
    : device_(std::move(device)), memory_(memory), faults_(faults) {
  const std::lock_guard lock(LiveStreams::Get().mutex);
  LiveStreams::Get().handles.insert(this);
}

EmulatedStream::~EmulatedStream() {
  const std::lock_guard lock(LiveStreams::Get().mutex);
  LiveStreams::Get().handles.erase(this);
}

EmulatedStream* EmulatedStream::FromHandle(StreamHandle handle) {
  const std::lock_guard lock(LiveStreams::Get().mutex);
  return LiveStreams::Get().handles.contains(handle) ? static_cast<EmulatedStream*>(handle)
                                                     : nullptr;
}

std::unique_ptr<StreamMark> EmulatedStream::Mark() const {
  return std::make_unique<EmulatedMark>(queue_);
}

Status EmulatedStream::PushCopy(std::function<Status()> copy) {
  std::unique_lock lock(faults_.mutex);
  const bool fail = std::exchange(faults_.fail, false);
  std::function<void()> wait = std::exchange(faults_.wait, nullptr);
  lock.unlock();
  return queue_.Push([fail, wait = std::move(wait), copy = std::move(copy)] {
    if (wait) wait();
    return fail ? Error(Code::kDeviceFailed, "the emulated device was told to fail this copy")
                : copy();
  });
}

Status EmulatedStream::Copy(void* destination, const void* source, size_t size) {
  return PushCopy([=] { return Move(destination, source, size, nullptr); });
}

Status EmulatedStream::CopyBetween(void* destination, DeviceBackend&, const void* source,
                                   DeviceBackend&, size_t size) {
  return Copy(destination, source, size);
}

Status EmulatedStream::CopyPieces(const PieceTable& table, const CopyGrid& grid) {
  return PushCopy([table, count = grid.pieces, memory = &memory_]() -> Status {
    GDRPC_RETURN_IF_ERROR(Resolve(table.pieces, count * sizeof(CopyPiece), memory).status());
    return MoveAll(table, count, memory);
  });
}

Status EmulatedStream::CopyPages(const PagedCopy& copy, const CopyGrid& grid) {
  return PushCopy([copy, count = grid.pieces, memory = &memory_]() -> Status {
    for (const uint64_t* table : {copy.to.bases, copy.to.pages, copy.from.bases, copy.from.pages}) {
      if (table != nullptr) GDRPC_RETURN_IF_ERROR(Resolve(table, sizeof(*table), memory).status());
    }
    return MoveAll(copy, count, memory);
  });
}

Status EmulatedStream::Fill(void* destination, uint8_t value, size_t size) {
  return queue_.Push([=, memory = &memory_]() -> Status {
    GDRPC_ASSIGN_OR_RETURN(void* target, Resolve(destination, size, memory));
    std::memset(target, value, size);
    return {};
  });
}

Status EmulatedStream::Delay(std::chrono::nanoseconds duration) {
  return queue_.Push([duration] {
    std::this_thread::sleep_for(duration);
    return Status();
  });
}

Status EmulatedStream::Synchronize() {
  queue_.Wait();
  return queue_.TakeFailure();
}

Result<bool> EmulatedStream::IsIdle() {
  if (!queue_.idle()) return false;
  GDRPC_RETURN_IF_ERROR(queue_.TakeFailure());
  return true;
}

}  // namespace gdrpc
