#include <ostream>

#include <gdrpc/butil/error.h>
#include <gdrpc/butil/text.h>
#include <gdrpc/rpc/path.h>

namespace gdrpc {

std::string_view TransportName(TransportKind transport) {
  switch (transport) {
    case TransportKind::kAuto:
      return "auto";
    case TransportKind::kTcp:
      return "tcp";
    case TransportKind::kShm:
      return "shm";
    case TransportKind::kRdma:
      return "rdma";
  }
  return "unknown";
}

Result<TransportKind> ParseTransport(std::string_view text) {
  for (const TransportKind transport :
       {TransportKind::kAuto, TransportKind::kTcp, TransportKind::kShm, TransportKind::kRdma}) {
    if (IsWord(text, TransportName(transport))) return transport;
  }
  return Error(Code::kInvalidArgument, "{} is not a transport: use auto, tcp, shm or rdma",
               Quote(text));
}

std::string Path::ToString() const {
  if (transport == TransportKind::kAuto) return "none";
  std::string text(TransportName(transport));
  text += route == Route::kHost ? " host" : route == Route::kGpuDirect ? " gpudirect" : " staged";
  if (!nic.empty()) text += " " + nic;
  if (!reason.empty()) text += " (" + reason + ")";
  return text;
}

std::ostream& operator<<(std::ostream& out, const Path& path) { return out << path.ToString(); }

}  // namespace gdrpc
