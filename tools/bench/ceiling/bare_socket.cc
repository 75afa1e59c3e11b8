#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <system_error>

#include <fmt/core.h>

#include <gdrpc/butil/units.h>

#include "bare_socket.h"
#include "ceilings.h"

namespace gdrpc::bench {
namespace {

// The most that one system call moves. Smaller turns are slower, and larger ones no faster.
constexpr size_t kTurn = 2 * kMiB;
// A short queue keeps the kernel's copy in the cache.
constexpr int kUnsentLimit = 512 * kKiB;

using AddressInfo = std::shared_ptr<addrinfo>;

Status Failure(std::string_view what) {
  return {Code::kSystemError,
          fmt::format("cannot {}: {}", what, std::generic_category().message(errno))};
}

Result<AddressInfo> Resolve(std::string_view address) {
  const size_t colon = address.rfind(':');
  std::string host(address.substr(0, colon));
  std::erase_if(host, [](char c) { return c == '[' || c == ']'; });
  const std::string port(colon == std::string_view::npos ? "none" : address.substr(colon + 1));
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0) {
    return Status(Code::kInvalidArgument,
                  fmt::format("cannot use '{}' as HOST:PORT: {}", address, gai_strerror(error)));
  }
  return AddressInfo(found, freeaddrinfo);
}

void Set(const UniqueFd& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof(value));
}

Result<size_t> Moved(ssize_t count) {
  if (count > 0) return static_cast<size_t>(count);
  if (count == 0) return Status(Code::kConnectionFailed, "the peer closed the connection");
  if (errno == EAGAIN || errno == EINTR) return size_t{0};
  return Failure("use the connection");
}

}  // namespace

BareSocket::BareSocket(UniqueFd fd) : fd_(std::move(fd)) {
  Set(fd_, IPPROTO_TCP, TCP_NODELAY, 1);
  Set(fd_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentLimit);
}

Result<BareSocket> BareSocket::Connect(std::string_view address) {
  GDRPC_ASSIGN_OR_RETURN(const AddressInfo to, Resolve(address));
  UniqueFd fd(socket(to->ai_family, SOCK_STREAM, 0));
  if (!fd.valid() || connect(fd.get(), to->ai_addr, to->ai_addrlen) != 0) {
    return Failure(fmt::format("connect to {}", address));
  }
  return BareSocket(std::move(fd));
}

Result<size_t> BareSocket::Send(const std::byte* data, size_t size) {
  if (size == 0) return size;
  return Moved(send(fd_.get(), data, std::min(size, kTurn), MSG_DONTWAIT | MSG_NOSIGNAL));
}

Result<size_t> BareSocket::Receive(std::byte* data, size_t size) {
  if (size == 0) return size;
  return Moved(recv(fd_.get(), data, std::min(size, kTurn), MSG_DONTWAIT));
}

Status BareSocket::MoveAll(std::span<const iovec> pieces, bool sending) {
  std::array<iovec, UIO_MAXIOV> batch;
  Patience patience(256);
  size_t done = 0;  // Of the first piece.
  while (!pieces.empty()) {
    msghdr message{.msg_iov = batch.data()};
    size_t& count = message.msg_iovlen;
    for (size_t room = kTurn; room > 0 && count < std::min(batch.size(), pieces.size()); ++count) {
      const size_t skip = count == 0 ? done : 0;
      batch[count] = {static_cast<std::byte*>(pieces[count].iov_base) + skip,
                      std::min(pieces[count].iov_len - skip, room)};
      room -= batch[count].iov_len;
    }
    GDRPC_ASSIGN_OR_RETURN(const size_t moved,
                           Moved(sending ? sendmsg(fd_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL)
                                         : recvmsg(fd_.get(), &message, MSG_DONTWAIT)));
    patience.Polled(moved > 0);
    for (done += moved; !pieces.empty() && done >= pieces[0].iov_len; pieces = pieces.subspan(1)) {
      done -= pieces[0].iov_len;
    }
  }
  return {};
}

Status BareSocket::Agree(uint64_t word) {
  uint64_t theirs = 0;
  GDRPC_RETURN_IF_ERROR(SendAll({{{&word, sizeof(word)}}}));
  GDRPC_RETURN_IF_ERROR(ReceiveAll({{{&theirs, sizeof(theirs)}}}));
  if (theirs == word) return {};
  return {Code::kSizeMismatch, "the two ends differ; give them the same flags"};
}

Result<BareListener> BareListener::Listen(std::string_view address) {
  GDRPC_ASSIGN_OR_RETURN(const AddressInfo at, Resolve(address));
  BareListener listener;
  listener.fd_.reset(socket(at->ai_family, SOCK_STREAM, 0));
  Set(listener.fd_, SOL_SOCKET, SO_REUSEADDR, 1);
  const int fd = listener.fd_.get();
  char port[NI_MAXSERV];
  if (bind(fd, at->ai_addr, at->ai_addrlen) != 0 || listen(fd, 1) != 0 ||
      getsockname(fd, at->ai_addr, &at->ai_addrlen) != 0 ||
      getnameinfo(at->ai_addr, at->ai_addrlen, nullptr, 0, port, sizeof(port), NI_NUMERICSERV) !=
          0) {
    return Failure(fmt::format("listen on {}", address));
  }
  listener.address_ = fmt::format("{}:{}", address.substr(0, address.rfind(':')), port);
  return listener;
}

Result<BareSocket> BareListener::Accept() {
  UniqueFd fd(accept(fd_.get(), nullptr, nullptr));
  if (!fd.valid()) return Failure("accept a connection");
  return BareSocket(std::move(fd));
}

}  // namespace gdrpc::bench
