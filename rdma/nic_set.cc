#include <ifaddrs.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <functional>
#include <map>

#include <fmt/format.h>
#include <glog/logging.h>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/text.h>
#include <gdrpc/rdma/gid_choice.h>
#include <gdrpc/rdma/nic_set.h>
#include <gdrpc/rdma/settings.h>
#include <gdrpc/rdma/verbs.h>

namespace gdrpc::rdma {
namespace {

// The host's verbs devices, which can be opened while this lives.
class DeviceList {
 public:
  static Result<DeviceList> Read(const Verbs& verbs) {
    int count = 0;
    DeviceList list(verbs.get_device_list(&count), verbs);
    if (list.devices_ == nullptr && errno != ENOSYS) {
      return Error(Code::kPathUnavailable, "cannot list the RDMA devices: {}", ErrnoText(errno));
    }
    if (list.devices_ == nullptr || count == 0) {
      return Status(Code::kPathUnavailable,
                    "this host has no RDMA device; if it should, check that ib_uverbs is loaded, "
                    "that the providers are installed and that /dev/infiniband is visible");
    }
    for (int i = 0; i < count; ++i) {
      list.names_.emplace_back(verbs.get_device_name(list.devices_[i]));
    }
    return list;
  }

  const std::vector<std::string>& names() const { return names_; }

  Result<ibv_device*> Find(const std::string& name) const {
    const auto found = std::find(names_.begin(), names_.end(), name);
    if (found != names_.end()) return devices_[found - names_.begin()];
    return Error(Code::kPathUnavailable, "there is no RDMA device {}; this host has {}",
                 Quote(name), fmt::join(names_, ", "));
  }

 private:
  DeviceList(ibv_device** devices, const Verbs& verbs)
      : devices_(devices, verbs.free_device_list) {}

  std::unique_ptr<ibv_device*[], void (*)(ibv_device**)> devices_;
  std::vector<std::string> names_;
};

// Opens the selected devices, and with none selected, selects all that can be opened.
Result<std::map<std::string, std::shared_ptr<Nic>>> OpenNics(
    const std::shared_ptr<const Verbs>& verbs, Selection& selection) {
  GDRPC_ASSIGN_OR_RETURN(const DeviceList list, DeviceList::Read(*verbs));
  for (const auto& [name, index] : selection.gid_indices) {
    if (!name.empty()) GDRPC_RETURN_IF_ERROR(list.Find(name).status());
  }
  std::map<std::string, std::shared_ptr<Nic>> nics;
  for (const Selection::Device& wanted : selection.devices) {
    if (nics.contains(wanted.name)) continue;
    GDRPC_ASSIGN_OR_RETURN(ibv_device* const device, list.Find(wanted.name));
    GDRPC_ASSIGN_OR_RETURN(nics[wanted.name], Nic::Open(verbs, device));
  }
  if (!nics.empty()) return nics;

  std::vector<std::string> reasons;
  for (const std::string& name : list.names()) {
    Result<std::shared_ptr<Nic>> nic = Nic::Open(verbs, *list.Find(name));
    if (nic.ok()) {
      nics[name] = std::move(*nic);
      selection.devices.push_back({name});
    } else {
      reasons.emplace_back(nic.status().message());
    }
  }
  if (nics.empty()) {
    return Error(Code::kPathUnavailable, "no RDMA device is usable: {}", fmt::join(reasons, "; "));
  }
  for (const std::string& reason : reasons) LOG(WARNING) << "skipping an RDMA device: " << reason;
  return nics;
}

// Empty if they cannot be read, which only weakens the choice of a GID.
std::vector<Gid> InterfaceAddresses() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Gid> addresses;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (const std::optional<Gid> gid = GidOf(each->ifa_addr)) addresses.push_back(*gid);
  }
  return addresses;
}

// The entries in use. Holes give ENODATA, and those of other namespaces may give other errors.
Result<std::vector<GidEntry>> ReadGids(const Nic& nic, uint8_t port, int length) {
  std::vector<GidEntry> table;
  int last_error = 0;
  for (int index = 0; index < length; ++index) {
    ibv_gid_entry raw{};
    const int error = nic.verbs().query_gid_ex(nic.context(), port, index, &raw, 0, sizeof(raw));
    if (error != 0 && error != ENODATA) last_error = error;
    if (error != 0 || raw.gid.global.interface_id == 0) continue;
    table.push_back({index, {}, raw.gid_type == IBV_GID_TYPE_ROCE_V1});
    std::memcpy(table.back().gid.data(), raw.gid.raw, sizeof(Gid));
  }
  if (!table.empty()) return table;
  return Error(Code::kPathUnavailable, "{} port {} has no GID: {}", nic.name(), port,
               last_error != 0 ? ErrnoText(last_error) : "give its interface an IP address");
}

struct RankedRoute {
  Route route;
  int rank;
};

Result<RankedRoute> ReadRoute(const std::shared_ptr<Nic>& nic, uint8_t port,
                              std::optional<int> gid_index, const LocalAddresses& local) {
  ibv_port_attr state{};
  if (const int error = (nic->verbs().query_port)(
          nic->context(), port, reinterpret_cast<_compat_ibv_port_attr*>(&state))) {
    return Error(Code::kPathUnavailable, "cannot query {} port {}: {}", nic->name(), port,
                 ErrnoText(error));
  }
  if (state.state != IBV_PORT_ACTIVE) {
    return Error(Code::kPathUnavailable, "{} port {} is {}", nic->name(), port,
                 state.state == IBV_PORT_INIT ? "waiting for a subnet manager" : "down");
  }
  GDRPC_ASSIGN_OR_RETURN(std::vector<GidEntry> table, ReadGids(*nic, port, state.gid_tbl_len));
  if (gid_index) {
    std::vector<int> in_use(table.size());
    std::transform(table.begin(), table.end(), in_use.begin(), std::mem_fn(&GidEntry::index));
    std::erase_if(table, [&](const GidEntry& entry) { return entry.index != *gid_index; });
    if (table.empty()) {
      return Error(Code::kPathUnavailable, "{} port {} has no GID at index {}, only at {}",
                   nic->name(), port, *gid_index, fmt::join(in_use, ", "));
    }
  }
  const GidEntry& entry = *ChooseGid(table, local);
  const bool infiniband = state.link_layer != IBV_LINK_LAYER_ETHERNET;
  return RankedRoute{{.nic = nic,
                      .port = port,
                      .gid_index = entry.index,
                      .gid = entry.gid,
                      .lid = infiniband ? state.lid : uint16_t{0},
                      .mtu = 128U << state.active_mtu,
                      .infiniband = infiniband,
                      .max_message_size = state.max_msg_sz},
                     RankGid(entry, local)};
}

}  // namespace

Result<std::shared_ptr<NicSet>> NicSet::Open(const RdmaOptions& options) {
  GDRPC_RETURN_IF_ERROR(CheckRanges(options));
  GDRPC_ASSIGN_OR_RETURN(Selection selection, Selection::Parse(options));
  GDRPC_ASSIGN_OR_RETURN(Verbs verbs, Verbs::Load(options));
  GDRPC_ASSIGN_OR_RETURN(const auto nics,
                         OpenNics(std::make_shared<const Verbs>(std::move(verbs)), selection));
  std::vector<Port> ports;
  for (const Selection::Device& device : selection.devices) {
    const std::shared_ptr<Nic>& nic = nics.at(device.name);
    const int count = nic->limits().ports;
    if (device.port.value_or(1) > count) {
      return Error(Code::kPathUnavailable, "{} has no port {}; it has {}", device.name,
                   device.port.value_or(1), count);
    }
    for (int number = device.port.value_or(1); number <= device.port.value_or(count); ++number) {
      const auto same = [&](const Port& port) { return port.nic == nic && port.number == number; };
      if (std::any_of(ports.begin(), ports.end(), same)) continue;
      ports.push_back({nic, static_cast<uint8_t>(number), selection.GidIndexOf(device.name)});
    }
  }
  return std::shared_ptr<NicSet>(new NicSet(std::move(ports), options.mtu));
}

Result<std::vector<Route>> NicSet::Routes(const sockaddr* socket_local_address) const {
  const LocalAddresses local{GidOf(socket_local_address), InterfaceAddresses()};
  std::multimap<int, Route, std::greater<>> ranked;
  std::vector<std::string> reasons;
  for (const Port& port : ports_) {
    port.nic->DrainEvents();
    Result<RankedRoute> read = ReadRoute(port.nic, port.number, port.gid_index, local);
    if (!read.ok()) {
      reasons.emplace_back(read.status().message());
      continue;
    }
    if (mtu_cap_ != 0) read->route.mtu = std::min(read->route.mtu, mtu_cap_);
    ranked.emplace(read->rank, std::move(read->route));
  }
  if (ranked.empty()) {
    return Error(Code::kPathUnavailable, "no RDMA port is usable: {}", fmt::join(reasons, "; "));
  }
  std::vector<Route> routes;
  routes.reserve(ranked.size());
  for (auto& [rank, route] : ranked) routes.push_back(std::move(route));
  return routes;
}

std::vector<std::shared_ptr<Nic>> NicSet::nics() const {
  std::vector<std::shared_ptr<Nic>> nics;
  for (const Port& port : ports_) {
    if (std::find(nics.begin(), nics.end(), port.nic) == nics.end()) nics.push_back(port.nic);
  }
  return nics;
}

}  // namespace gdrpc::rdma
