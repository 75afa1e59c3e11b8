// Times the stream pool's gather and scatter of shuffled pages, and the device pool's allocator,
// beside what plain CUDA calls give.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include <fmt/core.h>
#include <gflags/gflags.h>
#include <nlohmann/json.hpp>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/butil/iobuf_copy.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/gpu_set.h>

#include "stream_ordered.h"

DEFINE_string(memory, "cuda", "cuda or emulated");
DEFINE_int32(device, 0, "The GPU's ordinal");
DEFINE_string(size, "256M", "Bytes per copy, a multiple of 64K");
DEFINE_uint32(repeats, 7, "Timed runs of each case; the median is reported");
DEFINE_bool(json, false, "End with one line of JSON");

namespace gdrpc {
namespace {

using Json = nlohmann::ordered_json;

// In microseconds, after one run to warm up.
Result<double> Median(const std::function<Status()>& run) {
  GDRPC_RETURN_IF_ERROR(run());
  std::vector<double> times;
  for (uint32_t i = 0; i < FLAGS_repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    GDRPC_RETURN_IF_ERROR(run());
    times.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

// `memory` must outlive the result.
IOBuf PagesOf(const IOBuf& memory, size_t page, const std::vector<size_t>& offsets) {
  const Block& whole = *IOBufAccess::Refs(memory)[0].block;
  const auto layout =
      std::make_shared<PageLayout>(PageLayout{{{whole.data, whole.region}}, offsets, page});
  auto* block = new OutsideBlock;
  block->location = whole.location;
  block->space = whole.space;
  block->capacity = layout->size();
  block->pages = layout.get();
  block->keep_alive = layout;
  return IOBufAccess::Wrap(block, 0, block->capacity);
}

struct Direction {
  const char* name;
  Pool& to;
  Pool& from;
  bool scatter;  // Whether the pages are the destination's.
};

Result<Json> TimeCopies(Gpu& gpu, const Direction& way, size_t page, const std::string& bytes) {
  const size_t size = bytes.size();
  GDRPC_ASSIGN_OR_RETURN(IOBuf to, way.to.Allocate(size));
  GDRPC_ASSIGN_OR_RETURN(IOBuf from, way.from.Allocate(size));
  GDRPC_ASSIGN_OR_RETURN(Stream stream, gpu.device().CreateStream());
  GDRPC_RETURN_IF_ERROR(from.copy_from(bytes.data(), size));
  auto* target = static_cast<char*>(to.part(0).data);
  const auto* origin = static_cast<const char*>(from.part(0).data);
  std::vector<size_t> offsets;
  for (size_t offset = 0; offset < size; offset += page) offsets.push_back(offset);
  std::shuffle(offsets.begin(), offsets.end(), std::mt19937(1));
  const auto to_offset = [&](size_t i) { return way.scatter ? offsets[i] : i * page; };
  const auto from_offset = [&](size_t i) { return way.scatter ? i * page : offsets[i]; };

  GDRPC_ASSIGN_OR_RETURN(
      const double loop, Median([&]() -> Status {
        for (size_t i = 0; i < offsets.size(); ++i) {
          GDRPC_RETURN_IF_ERROR(stream.Copy(target + to_offset(i), origin + from_offset(i), page));
        }
        return stream.Synchronize();
      }));
  // This also leaves the destination unshuffled, so that the check sees the stream pool's work.
  GDRPC_ASSIGN_OR_RETURN(const double contiguous, Median([&]() -> Status {
                           GDRPC_RETURN_IF_ERROR(stream.Copy(target, origin, size));
                           return stream.Synchronize();
                         }));
  const IOBuf pages = PagesOf(way.scatter ? to : from, page, offsets);
  GDRPC_ASSIGN_OR_RETURN(const double pooled,
                         Median([&] { return way.scatter ? Copy(pages, from) : Copy(to, pages); }));

  GDRPC_ASSIGN_OR_RETURN(const std::string got, to.to_string());
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (got.compare(to_offset(i), page, bytes, from_offset(i), page) != 0) {
      return Error(Code::kInternal, "{}: page {} of {} is wrong", way.name, i, offsets.size());
    }
  }
  fmt::print("{:<12}{:>8}{:>13.0f}{:>12.0f}{:>12.0f}{:>15.2f}{:>9.1f}\n", way.name,
             FormatSize(page), pooled, contiguous, loop, contiguous / pooled, loop / pooled);
  std::fflush(stdout);
  return Json{
      {"direction", way.name},       {"page_size", page}, {"stream_pool_us", pooled},
      {"contiguous_us", contiguous}, {"loop_us", loop},   {"of_contiguous", contiguous / pooled},
      {"times_loop", loop / pooled}};
}

Result<Json> TimeAllocators(Gpu& gpu, size_t size) {
  Json row{{"size", size}};
  const auto time = [&](const char* name, const AllocateAndFree& pair) -> Status {
    constexpr int kPairs = 10000;
    GDRPC_ASSIGN_OR_RETURN(const double total, Median([&]() -> Status {
                             for (int i = 0; i < kPairs; ++i) GDRPC_RETURN_IF_ERROR(pair());
                             return {};
                           }));
    row[fmt::format("{}_us", name)] = total / kPairs;
    fmt::print("allocate and free {:>7}, {:<17}{:>8.3f} us\n", FormatSize(size), name,
               total / kPairs);
    return {};
  };
  GDRPC_RETURN_IF_ERROR(time("pool", [&] { return gpu.device_pool().Allocate(size).status(); }));
  GDRPC_RETURN_IF_ERROR(WithStreamOrderedAllocator(
      gpu, size, [&](const AllocateAndFree& pair) { return time("cuda_malloc_async", pair); }));
  return row;
}

Status Run() {
  const bool emulated = FLAGS_memory == "emulated";
  if (!emulated && FLAGS_memory != "cuda") {
    return Error(Code::kInvalidArgument, "--memory is cuda or emulated, not {}", FLAGS_memory);
  }
  GDRPC_ASSIGN_OR_RETURN(const size_t size, ParseSize(FLAGS_size));
  if (size == 0 || size % (64 * kKiB) != 0 || size > 4 * kGiB || FLAGS_repeats == 0) {
    return Error(Code::kInvalidArgument,
                 "--size must be a multiple of 64K up to 4G, and --repeats at least 1");
  }
  GpuSet gpus({.backend = emulated ? GpuBackend::kEmulated : GpuBackend::kCuda});
  GDRPC_ASSIGN_OR_RETURN(const std::shared_ptr<Gpu> gpu, gpus.Open(FLAGS_device));
  fmt::print("{} ({}): {} of shuffled pages, medians of {} in us{}\n", gpu->name(),
             gpu->device().model(), FormatSize(size), FLAGS_repeats,
             emulated ? "; emulated, so these are not performance figures" : "");
  fmt::print("{:<12}{:>8}{:>13}{:>12}{:>12}{:>15}{:>9}\n", "", "page", "stream pool", "contiguous",
             "loop", "of contiguous", "x loop");

  std::string bytes(size, '\0');
  std::mt19937_64 random(1);
  for (size_t i = 0; i < size; i += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, 8);
  }
  Json report{{"device", gpu->device().model()}, {"emulated", emulated}, {"size", size}};
  Pool& device = gpu->device_pool();
  Pool& pinned = gpu->pinned_pool();
  for (const Direction& way : {Direction{"D2D gather", device, device, false},
                               Direction{"D2D scatter", device, device, true},
                               Direction{"D2H gather", pinned, device, false},
                               Direction{"H2D scatter", device, pinned, true}}) {
    for (const size_t page : {4 * kKiB, 64 * kKiB}) {
      GDRPC_ASSIGN_OR_RETURN(Json row, TimeCopies(*gpu, way, page, bytes));
      report["copies"].push_back(std::move(row));
    }
  }
  for (const size_t block : {64 * kKiB, 8 * kMiB}) {
    GDRPC_ASSIGN_OR_RETURN(Json row, TimeAllocators(*gpu, block));
    report["allocations"].push_back(std::move(row));
  }
  if (FLAGS_json) fmt::print("{}\n", report.dump());
  return {};
}

}  // namespace
}  // namespace gdrpc

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): only bad_alloc
  gflags::SetUsageMessage("times the GPU gather and scatter, and the pool allocator");
  gflags::ParseCommandLineFlags(&argc, &argv, true);
  const gdrpc::Status status =
      argc > 1 ? gdrpc::Error(gdrpc::Code::kInvalidArgument, "unexpected argument {}", argv[1])
               : gdrpc::Run();
  if (!status.ok()) fmt::print(stderr, "gpu_bench: {}\n", status.message());
  return status.ok() ? 0 : 1;
}
