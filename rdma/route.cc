#include <arpa/inet.h>

#include <fmt/core.h>

#include <gdrpc/rdma/nic.h>
#include <gdrpc/rdma/route.h>

namespace gdrpc::rdma {

std::string FormatGid(const Gid& gid) {
  char text[INET6_ADDRSTRLEN];
  return inet_ntop(AF_INET6, gid.data(), text, sizeof(text));
}

std::string Route::ToString() const {
  return fmt::format("{} port {}, GID {} ({})", nic == nullptr ? "no device" : nic->name(), port,
                     gid_index, FormatGid(gid));
}

}  // namespace gdrpc::rdma
