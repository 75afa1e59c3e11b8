#include <sys/socket.h>
#include <sys/un.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include <gdrpc/butil/error.h>
#include <gdrpc/rpc/transport/shm/local_socket.h>

namespace gdrpc::shm {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kBacklog = 16;

// A name in the abstract namespace starts with a zero byte.
std::string AbstractName(uint64_t number) { return fmt::format("{}gdrpc.{:x}", '\0', number); }
std::string FileName(uint64_t number, const std::string& folder) {
  return fmt::format("{}/gdrpc.{:x}", folder, number);
}

// A new socket on which `act`, which is bind or connect, has succeeded. Else errno says why not.
template <typename Act>
UniqueFd SocketAt(const std::string& name, Act act) {
  sockaddr_un address{AF_UNIX};
  if (name.size() >= sizeof(address.sun_path)) {
    errno = ENAMETOOLONG;
    return {};
  }
  name.copy(address.sun_path, name.size());
  UniqueFd fd(socket(AF_UNIX, SOCK_SEQPACKET | kFlags, 0));
  if (!fd.valid() || act(fd.get(), reinterpret_cast<const sockaddr*>(&address),
                         offsetof(sockaddr_un, sun_path) + name.size()) == 0) {
    return fd;
  }
  const int error = errno;
  fd.reset();
  errno = error;
  return {};
}

// In a user namespace, every user that it does not map shows as this one.
bool StandsForAnyone(uid_t user) {
  uid_t overflow = 65534;
  std::ifstream("/proc/sys/kernel/overflowuid") >> overflow;
  if (user != overflow) return false;
  uint64_t inside = 0;
  uint64_t outside = 0;
  uint64_t count = 0;
  std::ifstream("/proc/self/uid_map") >> inside >> outside >> count;
  return count != UINT32_MAX;
}

Status CheckSameUser(int socket) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return Error(Code::kSystemError, "cannot tell who the peer is: {}", ErrnoText(errno));
  }
  if (peer.uid != geteuid()) {
    return Error(Code::kPathUnavailable, "it runs as user {} and this process as user {}", peer.uid,
                 geteuid());
  }
  if (!StandsForAnyone(peer.uid)) return {};
  return Error(Code::kPathUnavailable, "user {} may stand for anyone in this user namespace",
               peer.uid);
}

union Control {
  cmsghdr header;
  std::byte room[CMSG_SPACE(sizeof(int))];
};

}  // namespace

Status LocalListener::Open(uint64_t number, const std::string& folder) {
  const auto add = [this](const std::string& name) {
    UniqueFd socket = SocketAt(name, bind);
    if (!socket.valid()) return false;
    if (name[0] != '\0') file_ = name;
    return listen(sockets_.emplace_back(std::move(socket)).get(), kBacklog) == 0;
  };
  if (!add(AbstractName(number))) {
    return Error(Code::kSystemError, "cannot listen on a Unix socket: {}", ErrnoText(errno));
  }
  if (folder.empty() || add(FileName(number, folder))) return {};
  return Error(Code::kSystemError, "cannot make a socket in {} (shm_socket_folder): {}", folder,
               ErrnoText(errno));
}

void LocalListener::Close() {
  sockets_.clear();
  if (!file_.empty()) unlink(std::exchange(file_, {}).c_str());
}

std::vector<UniqueFd> LocalListener::AcceptAll() {
  std::vector<UniqueFd> accepted;
  for (const UniqueFd& listener : sockets_) {
    for (int i = 0; i <= kBacklog; ++i) {
      UniqueFd socket(accept4(listener.get(), nullptr, nullptr, kFlags));
      if (!socket.valid()) break;
      if (CheckSameUser(socket.get()).ok()) accepted.push_back(std::move(socket));
    }
  }
  return accepted;
}

Result<UniqueFd> ConnectLocal(uint64_t number, const std::string& folder) {
  UniqueFd socket = SocketAt(AbstractName(number), connect);
  if (!socket.valid() && errno != ECONNREFUSED) {
    return Error(Code::kSystemError, "cannot connect to its Unix socket: {}", ErrnoText(errno));
  }
  if (!socket.valid() && folder.empty()) {
    return Status(Code::kPathUnavailable,
                  "it is in another network namespace; give both ends a folder that they share as "
                  "shm_socket_folder");
  }
  if (!socket.valid()) socket = SocketAt(FileName(number, folder), connect);
  if (!socket.valid()) {
    return Error(Code::kPathUnavailable,
                 "it is in another network namespace, and its socket in {} (shm_socket_folder) "
                 "cannot be reached: {}",
                 folder, ErrnoText(errno));
  }
  GDRPC_RETURN_IF_ERROR(CheckSameUser(socket.get()));
  return socket;
}

Result<bool> SendPacket(int socket, std::string_view bytes, int fd) {
  iovec data{const_cast<char*>(bytes.data()), bytes.size()};
  msghdr message{nullptr, 0, &data, 1};
  Control control{};
  if (fd >= 0) {
    control.header = {CMSG_LEN(sizeof(fd)), SOL_SOCKET, SCM_RIGHTS};
    std::memcpy(CMSG_DATA(&control.header), &fd, sizeof(fd));
    message.msg_control = &control;
    message.msg_controllen = sizeof(control);
  }
  if (sendmsg(socket, &message, MSG_NOSIGNAL) >= 0) return true;
  // The last says that this user has too many descriptors on their way.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return false;
  if (errno == EPIPE) return Status(Code::kConnectionFailed, "the peer closed the connection");
  return Error(Code::kConnectionFailed, "the connection broke: {}", ErrnoText(errno));
}

Result<Packet> ReceivePacket(int socket) {
  char bytes[kMaxPacketSize];
  iovec data{bytes, sizeof(bytes)};
  Control control{};
  // With room for exactly one descriptor, the kernel closes any more.
  msghdr message{nullptr, 0, &data, 1, &control, CMSG_LEN(sizeof(int))};
  const ssize_t size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
  Packet packet;
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return packet;
  if (control.header.cmsg_type == SCM_RIGHTS && control.header.cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(&control.header), sizeof(fd));
    packet.fd.reset(fd);
  }
  if (size <= 0) return Status(Code::kConnectionFailed, "the peer closed the connection");
  packet.bytes.assign(bytes, size);
  packet.lost_fd = !packet.fd.valid() && (message.msg_flags & MSG_CTRUNC) != 0;
  return packet;
}

const std::string& MachineId() {
  static const std::string* const id = [] {
    auto* text = new std::string;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> *text;
    return text;
  }();
  return *id;
}

}  // namespace gdrpc::shm
