#pragma once

// Unix sockets between two processes of one user. They keep packet boundaries, carry descriptors,
// and never block.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <gdrpc/butil/status.h>
#include <gdrpc/butil/unique_fd.h>

namespace gdrpc::shm {

// Listens under a number: in the abstract namespace, which leaves nothing behind, and in `folder`
// unless that is empty. The file there goes with this object.
class LocalListener {
 public:
  LocalListener() = default;
  LocalListener(const LocalListener&) = delete;
  LocalListener& operator=(const LocalListener&) = delete;
  ~LocalListener() { Close(); }

  Status Open(uint64_t number, const std::string& folder);
  void Close();
  // The connections that are waiting, less those of other users.
  std::vector<UniqueFd> AcceptAll();

 private:
  std::vector<UniqueFd> sockets_;
  std::string file_;
};

// Tries the abstract namespace and then `folder`. Fails if another user is listening.
Result<UniqueFd> ConnectLocal(uint64_t number, const std::string& folder);

struct Packet {
  std::string bytes;  // Empty if none was waiting.
  UniqueFd fd;
  bool lost_fd = false;  // One was sent, and this process had no room for it.
};
inline constexpr size_t kMaxPacketSize = 1024;

// False if the socket is full. `fd` may be -1.
Result<bool> SendPacket(int socket, std::string_view bytes, int fd = -1);
// Fails once the peer has closed.
Result<Packet> ReceivePacket(int socket);

// Equal for all processes under one kernel.
const std::string& MachineId();

}  // namespace gdrpc::shm
