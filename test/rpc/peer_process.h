#pragma once

// A second process for the tests that stop and kill their peer: this same program, in another role.

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include <gdrpc/butil/unique_fd.h>
#include <gdrpc/test/rpc/rig.h>

namespace gdrpc::test {

// Replies with as many bytes of device memory as the request says, in the pattern of that number.
inline constexpr char kFetch[] = "test.Peer/Fetch";
// Counts the request if its attachment is not the pattern of its size. The other gives the count.
inline constexpr char kCheck[] = "test.Peer/Check";
inline constexpr char kCountWrong[] = "test.Peer/CountWrong";

enum class Role {
  // Serves these and kEcho, and prints its address.
  kServer,
  // Sends kPeerTransferSize bytes to kPlace, and asks kHold for a reply. Then it waits.
  kClient,
  // Returns from main with its runtime alive, calls in flight and buffers held.
  kQuitter,
};
inline constexpr size_t kPeerTransferSize = 24 * kMiB;

class PeerProcess {
 public:
  PeerProcess(Role role, const Testbed& testbed, const std::string& server_address = "");
  PeerProcess(const PeerProcess&) = delete;
  ~PeerProcess();

  std::string ReadLine();
  // Each returns once the process has stopped or died.
  void Freeze();
  void Kill();
  // The exit status, or -1 after a signal.
  int Wait();

 private:
  pid_t pid_ = 0;
  UniqueFd output_;
};

// The exit status if the arguments give this process a role.
std::optional<int> RunAsPeer(const std::vector<std::string>& arguments);

size_t CountDescriptors();

}  // namespace gdrpc::test
