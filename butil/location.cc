#include <ostream>

#include <gdrpc/butil/location.h>

namespace gdrpc {

std::string Location::ToString() const {
  if (kind == MemoryKind::kHost) return "host";
  return (on_device() ? "device:" : "pinned:") + std::to_string(device);
}

std::ostream& operator<<(std::ostream& out, const Location& location) {
  return out << location.ToString();
}

}  // namespace gdrpc
