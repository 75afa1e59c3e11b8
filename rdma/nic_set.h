#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <gdrpc/butil/status.h>
#include <gdrpc/rdma/nic.h>
#include <gdrpc/rdma/options.h>
#include <gdrpc/rdma/route.h>

struct sockaddr;

namespace gdrpc::rdma {

// The NICs that the options select. Thread-safe.
class NicSet {
 public:
  // Blocks. Fails with kInvalidArgument for a bad option, and with kPathUnavailable and the reason
  // if there is no usable NIC. A device that the options name must be usable; others are skipped.
  static Result<std::shared_ptr<NicSet>> Open(const RdmaOptions& options);

  // One route for each active port, best first, or why there is none. The best holds the address of
  // the connection's own TCP socket, which may be null. Ports and GID tables change as links flap,
  // so each call reads them again, and blocks.
  Result<std::vector<Route>> Routes(const sockaddr* socket_local_address) const;

  std::vector<std::shared_ptr<Nic>> nics() const;

 private:
  struct Port {
    std::shared_ptr<Nic> nic;
    uint8_t number;
    std::optional<int> gid_index;
  };

  NicSet(std::vector<Port> ports, uint32_t mtu_cap) : ports_(std::move(ports)), mtu_cap_(mtu_cap) {}

  const std::vector<Port> ports_;
  const uint32_t mtu_cap_;
};

}  // namespace gdrpc::rdma
