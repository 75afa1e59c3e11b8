#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>

#include <gdrpc/butil/error.h>
#include <gdrpc/rpc/link/socket.h>

namespace gdrpc {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

Status Reason(int error) {
  if (error == EMFILE) {
    return {Code::kSystemError, "this process has too many open files; raise ulimit -n"};
  }
  return {Code::kSystemError, ErrnoText(error)};
}

// A kernel that lacks an option only loses its benefit.
void Set(int socket, int level, int option, int value) {
  setsockopt(socket, level, option, &value, sizeof(value));
}

void Tune(int socket) {
  Set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  // Bytes that wait in the kernel cannot be passed by a small call.
  Set(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 512 << 10);
  // Idle or not, a connection notices in 30 s that the other machine has gone.
  Set(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
  Set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  Set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  Set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
}

}  // namespace

Result<UniqueFd> BeginConnect(const SocketAddress& address) {
  UniqueFd fd(socket(address.storage.ss_family, SOCK_STREAM | kSocketFlags, 0));
  if (!fd.valid()) return Reason(errno);
  Tune(fd.get());
  if (connect(fd.get(), address.get(), address.size) != 0 && errno != EINPROGRESS) {
    return Reason(errno);
  }
  return fd;
}

Status ConnectOutcome(int socket) {
  int error = 0;
  socklen_t size = sizeof(error);
  if (getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) != 0) return Reason(errno);
  if (error != 0) return Reason(error);
  // Connecting to an unused local port can pick that same port as its source, and meet itself.
  SocketAddress peer;
  if (getpeername(socket, peer.get(), &peer.size) != 0) return Reason(errno);
  return peer.ToString() == LocalAddress(socket).ToString() ? Reason(ECONNREFUSED) : Status();
}

Result<UniqueFd> Listen(const SocketAddress& address) {
  UniqueFd fd(socket(address.storage.ss_family, SOCK_STREAM | kSocketFlags, 0));
  if (!fd.valid()) return Reason(errno);
  Set(fd.get(), SOL_SOCKET, SO_REUSEADDR, 1);
  if (bind(fd.get(), address.get(), address.size) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    return Reason(errno);
  }
  return fd;
}

Result<UniqueFd> Accept(int listener, SocketAddress& peer) {
  UniqueFd fd(accept4(listener, peer.get(), &peer.size, kSocketFlags));
  if (fd.valid()) {
    Tune(fd.get());
  } else if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) {
    return Reason(errno);
  }
  return fd;
}

SocketAddress LocalAddress(int socket) {
  SocketAddress address;
  getsockname(socket, address.get(), &address.size);
  return address;
}

}  // namespace gdrpc
