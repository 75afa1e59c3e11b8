#include <algorithm>
#include <cstring>

#include <fmt/core.h>

#include <gdrpc/test/support/sim_nic/payload.h>

namespace gdrpc::sim {
namespace {

constexpr size_t kBounceBytes = 1 << 20;

bool Read(std::byte* to_host, const Piece& from) {
  if (from.device != nullptr) return from.device->memory.read(to_host, from.address, from.size);
  std::memmove(to_host, from.address, from.size);
  return true;
}

bool Move(const Piece& from, const Piece& to) {
  if (from.device != nullptr && from.device->detached) return false;
  if (to.device == nullptr) return Read(to.address, from);
  if (to.device->detached) return false;

  DeviceHooks& memory = to.device->memory;
  if (memory.hides_writes && memory.hides_writes()) {
    auto bytes = std::make_unique_for_overwrite<std::byte[]>(to.size);
    if (!Read(bytes.get(), from)) return false;
    to.device->hidden.push_back({to.address, to.size, std::move(bytes)});
    return true;
  }
  if (from.device == nullptr) return memory.write(to.address, from.address, to.size);

  const auto bounce = std::make_unique_for_overwrite<std::byte[]>(std::min(to.size, kBounceBytes));
  for (size_t done = 0; done < to.size; done += kBounceBytes) {
    const size_t size = std::min(to.size - done, kBounceBytes);
    if (!Read(bounce.get(), {from.address + done, size, from.device})) return false;
    if (!memory.write(to.address + done, bounce.get(), size)) return false;
  }
  return true;
}

}  // namespace

std::string Resolve(const Qp& qp, std::span<const ibv_sge> sges, bool writing,
                    std::vector<Piece>& pieces) {
  pieces.clear();
  for (const ibv_sge& sge : sges) {
    if (sge.length == 0) continue;
    const auto found = qp.nic->mrs.find(sge.lkey);
    if (found == qp.nic->mrs.end()) return fmt::format("unknown local key {:#x}", sge.lkey);
    const Mr& mr = *found->second;
    if (mr.pd != qp.pd) return fmt::format("key {:#x} is of another protection domain", sge.lkey);
    const uint64_t offset = sge.addr - mr.iova;
    if (sge.addr < mr.iova || offset > mr.length || sge.length > mr.length - offset) {
      return fmt::format("{} bytes at {:#x} are out of the bounds of {} bytes at {:#x}", sge.length,
                         sge.addr, mr.length, mr.iova);
    }
    if (writing && (mr.access & IBV_ACCESS_LOCAL_WRITE) == 0) {
      return fmt::format("key {:#x} lacks IBV_ACCESS_LOCAL_WRITE", sge.lkey);
    }
    auto* start = static_cast<std::byte*>(mr.device ? reinterpret_cast<void*>(mr.iova) : mr.addr);
    pieces.push_back({start + offset, sge.length, mr.device.get()});
  }
  return {};
}

bool Transfer(std::span<const Piece> from, std::span<const Piece> to, size_t length) {
  size_t read = 0;
  size_t written = 0;
  while (length > 0) {
    const Piece& source = from.front();
    const Piece& target = to.front();
    const size_t size = std::min({length, source.size - read, target.size - written});
    if (!Move({source.address + read, size, source.device},
              {target.address + written, size, target.device})) {
      return false;
    }
    length -= size;
    read = (read + size) % source.size;
    written = (written + size) % target.size;
    if (read == 0) from = from.subspan(1);
    if (written == 0) to = to.subspan(1);
  }
  return true;
}

uint64_t DeviceBytes(std::span<const Piece> pieces, size_t length) {
  uint64_t total = 0;
  for (const Piece& piece : pieces) {
    const size_t size = std::min(piece.size, length);
    if (piece.device != nullptr) total += size;
    length -= size;
  }
  return total;
}

bool RevealWrites(AttachedDevice& device, uint64_t begin, uint64_t end) {
  bool ok = true;
  for (AttachedDevice::HiddenWrite& write : device.hidden) {
    const auto address = reinterpret_cast<uint64_t>(write.address);
    if (address >= end || address + write.size <= begin) continue;
    ok &= device.memory.write(write.address, write.bytes.get(), write.size);
    write.bytes.reset();
  }
  std::erase_if(device.hidden, [](const auto& write) { return write.bytes == nullptr; });
  return ok;
}

}  // namespace gdrpc::sim
