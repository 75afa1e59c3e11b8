#pragma once

// What gdrpc peers add to a call's meta, checked and in plain types.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <gdrpc/rpc/bulk/parts.h>

namespace gdrpc {

struct Announcement {
  uint64_t transfer_id;
  PartList parts;
};

// How a request's attachment landed at the server.
struct LandingReport {
  bool device = false;
  size_t staged_bytes = 0;
  Fallback staging_reason = Fallback::kNone;

  bool empty() const { return !device && staged_bytes == 0; }
};

struct Cargo {
  std::optional<Announcement> message;
  std::optional<Announcement> attachment;
  PartList frame_parts;  // Empty unless an attachment in the frame has several.
  LandingReport request_landing;

  // `failure` is the code for bytes that make no sense.
  static Result<Cargo> Decode(std::string_view bytes, Code failure);
  std::string Encode() const;
};

}  // namespace gdrpc
