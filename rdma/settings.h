#pragma once

// Reads and checks RdmaOptions. Internal.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <gdrpc/butil/status.h>
#include <gdrpc/rdma/options.h>

namespace gdrpc::rdma {

inline constexpr uint32_t kMinBlockSize = 1024;

bool IsMtu(uint32_t bytes);

// Checks the numeric options.
Status CheckRanges(const RdmaOptions& options);

// RdmaOptions::devices and gid_index.
struct Selection {
  struct Device {
    std::string name;
    std::optional<int> port;
  };

  static Result<Selection> Parse(const RdmaOptions& options);

  std::optional<int> GidIndexOf(const std::string& device) const;

  std::vector<Device> devices;
  std::map<std::string, int> gid_indices;  // The empty name stands for every other device.
};

}  // namespace gdrpc::rdma
