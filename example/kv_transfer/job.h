#pragma once

// What the prefill and the decode side of kv_transfer have in common.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include <gdrpc/gdrpc.h>

namespace gdrpc::kv {

inline constexpr std::string_view kBeginMethod = "example.kv.Prefill/Begin";
inline constexpr std::string_view kFetchMethod = "example.kv.Prefill/Fetch";

struct Job {
  size_t layer_size() const { return pages * page_size; }

  size_t layers = 0;
  size_t pages = 0;  // In each layer.
  size_t page_size = 0;
  uint64_t seed = 0;
  std::chrono::nanoseconds compute{};  // For each layer.
};

// A layer's pages in the prompt's order. No two layers, pages or positions repeat a pattern.
Result<std::vector<uint8_t>> LayerContents(const Job& job, size_t layer);

// The numbers below `count`, in a random order.
std::vector<uint32_t> Shuffled(size_t count, std::mt19937_64& random);

}  // namespace gdrpc::kv
