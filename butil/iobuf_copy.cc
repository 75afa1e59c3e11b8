#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <vector>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/butil/host_copy.h>
#include <gdrpc/butil/iobuf_copy.h>
#include <gdrpc/butil/latch.h>
#include <gdrpc/butil/memory_space.h>

namespace gdrpc {
namespace {

// The share of a copy that one GPU carries out.
struct Submission {
  MemorySpace* space;
  IOBuf destination;
  IOBuf source;
};

// Calls `done` with the first failure once every submission has ended.
class Join {
 public:
  Join(size_t count, MemorySpace::Done done) : left_(count), done_(std::move(done)) {}

  void Arrive(Status status) {
    {
      const std::lock_guard lock(mutex_);
      if (status_.ok()) status_ = std::move(status);
      if (--left_ != 0) return;
    }
    done_(status_);
  }

 private:
  std::mutex mutex_;
  size_t left_;
  Status status_;
  MemorySpace::Done done_;
};

// Does the host-to-host share at once and sorts the rest by GPU. It empties both buffers.
std::vector<Submission> Split(IOBuf& destination, IOBuf& source) {
  std::vector<Submission> submissions;
  while (!source.empty()) {
    const BlockRef to = IOBufAccess::Refs(destination).front();
    const BlockRef from = IOBufAccess::Refs(source).front();
    const size_t size = std::min(to.size, from.size);
    const Block* mover = to.block->location.on_device() ? to.block : from.block;
    if (!mover->location.on_device()) {
      CopyOnHost(destination.cut(size), source.cut(size), size);
      continue;
    }
    auto found = std::find_if(submissions.begin(), submissions.end(),
                              [&](const Submission& other) { return other.space == mover->space; });
    if (found == submissions.end()) found = submissions.insert(found, {mover->space, {}, {}});
    found->destination.append(destination.cut(size));
    found->source.append(source.cut(size));
  }
  return submissions;
}

Status CheckCopy(const IOBuf& destination, const IOBuf& source) {
  if (destination.size() != source.size()) {
    return Error(Code::kSizeMismatch, "cannot copy {} bytes into a destination of {} bytes",
                 source.size(), destination.size());
  }
  return CheckWritable(destination);
}

Status CheckRange(const IOBuf& buffer, size_t size, size_t offset) {
  if (offset <= buffer.size() && size <= buffer.size() - offset) return {};
  return Error(Code::kInvalidArgument, "{} bytes at offset {} lie outside a buffer of {} bytes",
               size, offset, buffer.size());
}

// The range's address if it lies in the first block, in host memory. That needs no submission.
std::byte* InFirstHostBlock(const IOBuf& buffer, size_t size, size_t offset, bool writing) {
  if (buffer.empty()) return nullptr;
  const BlockRef& ref = IOBufAccess::Refs(buffer).front();
  const Block& block = *ref.block;
  const bool plain =
      block.pages == nullptr && !block.location.on_device() && (block.writable || !writing);
  return plain && size != 0 && offset < ref.size && size <= ref.size - offset
             ? block.data + ref.offset + offset
             : nullptr;
}

}  // namespace

void CopyAsync(IOBuf destination, IOBuf source, std::function<void(Status)> done) {
  Status status = CheckCopy(destination, source);
  std::vector<Submission> submissions;
  if (status.ok()) submissions = Split(destination, source);
  if (submissions.empty()) {
    destination.clear();
    source.clear();
    return done(std::move(status));
  }
  auto join = std::make_shared<Join>(submissions.size(), std::move(done));
  for (Submission& submission : submissions) {
    submission.space->Copy(std::move(submission.destination), std::move(submission.source),
                           [join](Status result) { join->Arrive(std::move(result)); });
  }
}

Status Copy(IOBuf destination, IOBuf source) {
  Status status;
  Latch latch;
  CopyAsync(std::move(destination), std::move(source), [&](Status result) {
    status = std::move(result);
    latch.Open();
  });
  latch.Wait();
  return status;
}

Status IOBuf::copy_to(void* host, size_t size, size_t offset) const {
  if (const std::byte* bytes = InFirstHostBlock(*this, size, offset, false)) {
    std::memcpy(host, bytes, size);
    return {};
  }
  GDRPC_RETURN_IF_ERROR(CheckRange(*this, size, offset));
  return size == 0 ? Status() : Copy(Adopt(host, size), slice(offset, size));
}

Status IOBuf::copy_from(const void* host, size_t size, size_t offset) {
  if (std::byte* bytes = InFirstHostBlock(*this, size, offset, true)) {
    std::memcpy(bytes, host, size);
    return {};
  }
  GDRPC_RETURN_IF_ERROR(CheckRange(*this, size, offset));
  return size == 0 ? Status() : Copy(slice(offset, size), Adopt(host, size));
}

Result<std::string> IOBuf::to_string() const {
  std::string bytes(size_, '\0');
  GDRPC_RETURN_IF_ERROR(copy_to(bytes.data(), size_));
  return bytes;
}

}  // namespace gdrpc
