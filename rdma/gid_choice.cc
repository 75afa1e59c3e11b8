#include <netinet/in.h>

#include <algorithm>
#include <cstring>

#include <gdrpc/rdma/gid_choice.h>

namespace gdrpc::rdma {
namespace {

constexpr Gid kIpv4Prefix = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
constexpr size_t kIpv4Offset = 12;

bool IsLinkLocal(const Gid& gid) {
  if (IsIpv4(gid)) return gid[kIpv4Offset] == 169 && gid[kIpv4Offset + 1] == 254;
  return gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
}

}  // namespace

std::optional<Gid> GidOf(const sockaddr* address) {
  Gid gid = kIpv4Prefix;
  if (address != nullptr && address->sa_family == AF_INET) {
    std::memcpy(&gid[kIpv4Offset], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  } else if (address != nullptr && address->sa_family == AF_INET6) {
    std::memcpy(gid.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, gid.size());
  } else {
    return std::nullopt;
  }
  return gid;
}

bool IsIpv4(const Gid& gid) {
  return std::equal(gid.begin(), gid.begin() + kIpv4Offset, kIpv4Prefix.begin());
}

int RankGid(const GidEntry& entry, const LocalAddresses& local) {
  const bool merits[] = {
      !entry.roce_v1,
      local.socket == entry.gid,
      std::count(local.interfaces.begin(), local.interfaces.end(), entry.gid) != 0,
      !IsLinkLocal(entry.gid),
      IsIpv4(entry.gid) == IsIpv4(local.socket.value_or(kIpv4Prefix)),
  };
  int rank = 0;
  for (const bool merit : merits) rank = 2 * rank + (merit ? 1 : 0);
  return rank;
}

const GidEntry* ChooseGid(std::span<const GidEntry> table, const LocalAddresses& local) {
  if (table.empty()) return nullptr;
  return &*std::max_element(table.begin(), table.end(), [&](const GidEntry& a, const GidEntry& b) {
    return RankGid(a, local) < RankGid(b, local);
  });
}

}  // namespace gdrpc::rdma
