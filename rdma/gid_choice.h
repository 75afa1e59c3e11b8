#pragma once

// Picks the entry of a port's GID table that a connection should use. No I/O. Internal.

#include <optional>
#include <span>
#include <vector>

#include <gdrpc/rdma/route.h>

struct sockaddr;

namespace gdrpc::rdma {

struct GidEntry {
  int index;
  Gid gid;
  bool roce_v1 = false;
};

// The addresses that make one entry better than another, each in the form of a GID.
struct LocalAddresses {
  std::optional<Gid> socket;    // Of the connection's TCP socket.
  std::vector<Gid> interfaces;  // Of this network namespace.
};

// The GID that RoCE makes of an IP address. None for null, and for other families.
std::optional<Gid> GidOf(const sockaddr* address);

bool IsIpv4(const Gid& gid);

// Higher is better, within a table and across ports. In order of weight:
//  - Not RoCE v1, which no router carries and which cannot talk to v2.
//  - The socket's own address, which the peer is known to reach.
//  - An address of this namespace, as a table can also list those of other containers.
//  - Not link-local.
//  - The socket's address family, which the peer will prefer too; with no socket, IPv4.
int RankGid(const GidEntry& entry, const LocalAddresses& local);

// The first of the best entries. Null if the table is empty.
const GidEntry* ChooseGid(std::span<const GidEntry> table, const LocalAddresses& local);

}  // namespace gdrpc::rdma
