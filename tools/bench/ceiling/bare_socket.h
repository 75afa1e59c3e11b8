#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include <gdrpc/butil/status.h>
#include <gdrpc/butil/unique_fd.h>

namespace gdrpc::bench {

// One TCP connection, which is polled and never slept on.
class BareSocket {
 public:
  static Result<BareSocket> Connect(std::string_view address);

  // These move what they can at once, which may be nothing. They fail once the peer has closed.
  Result<size_t> Send(const std::byte* data, size_t size);
  Result<size_t> Receive(std::byte* data, size_t size);

  Status SendAll(std::span<const iovec> pieces) { return MoveAll(pieces, true); }
  Status ReceiveAll(std::span<const iovec> pieces) { return MoveAll(pieces, false); }

  // Sends a word, and fails unless the peer sends the same.
  Status Agree(uint64_t word);

 private:
  friend class BareListener;
  explicit BareSocket(UniqueFd fd);

  Status MoveAll(std::span<const iovec> pieces, bool sending);

  UniqueFd fd_;
};

class BareListener {
 public:
  static Result<BareListener> Listen(std::string_view address);

  // With the port that was picked.
  const std::string& address() const { return address_; }
  Result<BareSocket> Accept();

 private:
  UniqueFd fd_;
  std::string address_;
};

}  // namespace gdrpc::bench
