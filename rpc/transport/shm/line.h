#pragma once

// What the parts of the shm transport have in common.

#include <cstdint>
#include <functional>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/unique_fd.h>
#include <gdrpc/rpc/bulk/environment.h>
#include <gdrpc/rpc/wire/control.h>

namespace gdrpc::shm {

// The frames of the ring's bulk stream, which have the form of control frames. See docs/wire.md.
enum class Notice : uint32_t {
  kChunk = 1,       // A tag, and where the bytes are.
  kCopied = 2,      // How many chunks the receiver is done with, in all.
  kAnswer = 3,      // To the last offer: empty, or why it is refused.
  kForget = 4,      // A region's id. Its owner is about to free it.
  kForgotten = 5,   // That id, once the region is unmapped.
  kReconsider = 6,  // Empty. The receiver has opened a GPU since it last answered.
};

// It bounds the description of one chunk.
inline constexpr size_t kMaxNoticeSize = 8 << 20;

struct Hub;

struct Context {
  Environment environment;
  Hub* hub;
};

// The way to the peer.
struct Line {
  // Appends a notice and returns its body, for the caller to fill.
  std::byte* Write(Notice notice, size_t size) {
    flush.Request(*context.environment.loop);
    return WriteControlFrame(static_cast<ControlType>(notice), size, notices);
  }

  const Context context;
  const std::shared_ptr<const UniqueFd> socket;
  Deferred flush;
  // Fails the connection. Not from inside a method of the transport.
  const std::function<void(const Status&)> fail;
  IOBuf notices;
};

template <typename... Args>
Status Breach(fmt::format_string<Args...> format, Args&&... args) {
  return Error(Code::kConnectionFailed, format, std::forward<Args>(args)...);
}

}  // namespace gdrpc::shm
