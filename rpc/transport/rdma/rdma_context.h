#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <gdrpc/rdma/options.h>
#include <gdrpc/rdma/route.h>
#include <gdrpc/rpc/transport/transport.h>

struct sockaddr;

namespace gdrpc {

namespace rdma {
class NicSet;
}

// A runtime's NICs, opened when first wanted. Thread-safe.
class RdmaContext {
 public:
  explicit RdmaContext(RdmaOptions options) : options_(std::move(options)) {}

  const RdmaOptions& options() const { return options_; }

  // Best first for a socket with this local address, which may be null. Blocks.
  Result<std::vector<rdma::Route>> Routes(const sockaddr* local_address);

  // One for each NIC, made when a connection first uses it.
  std::shared_ptr<Registrar> RegistrarOf(const rdma::Route& route);
  std::vector<std::shared_ptr<Registrar>> registrars() const;

 private:
  const RdmaOptions options_;
  std::mutex opening_;
  std::shared_ptr<rdma::NicSet> nics_;
  mutable std::mutex mutex_;
  std::map<const rdma::Nic*, std::shared_ptr<Registrar>> registrars_;
};

}  // namespace gdrpc
