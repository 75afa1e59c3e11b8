// Times the stream pool's gather and scatter of shuffled pages, and the device pool's allocator,
// beside what plain CUDA calls give.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include <fmt/core.h>
#include <gflags/gflags.h>
#include <nlohmann/json.hpp>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/gpu_set.h>

#include "stream_ordered.h"

DEFINE_string(memory, "cuda", "cuda or emulated");
DEFINE_int32(device, 0, "The GPU's ordinal");
DEFINE_string(size, "256M", "Bytes per copy, a multiple of 64K");
DEFINE_uint32(repeats, 15, "Timed runs of each case; the median is reported");
DEFINE_bool(json, false, "End with one line of JSON");

namespace gdrpc {
namespace {

using Json = nlohmann::ordered_json;
using Work = std::function<Status()>;

// In microseconds.
Result<double> Time(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  GDRPC_RETURN_IF_ERROR(work());
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
      .count();
}

// After one run to warm up.
Result<double> Median(const Work& work) {
  GDRPC_RETURN_IF_ERROR(work());
  std::vector<double> times(FLAGS_repeats);
  for (double& time : times) {
    GDRPC_ASSIGN_OR_RETURN(time, Time(work));
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

class Report {
 public:
  explicit Report(Json head) : json_(std::move(head)) {
    fmt::print("{:<40}{:>9}  {:<23}{:>9}{:>9}{:>8}\n", "", "us", "against", "us", "ratio",
               "target");
  }

  // The ratio is of speeds. A target of 0 is none.
  void Add(const std::string& work, double us, const char* rival, double rival_us, double target) {
    const double ratio = rival_us / us;
    Json row{
        {"work", work}, {"us", us}, {"against", rival}, {"against_us", rival_us}, {"ratio", ratio}};
    fmt::print("{:<40}{:>9.{}f}  {:<23}{:>9.{}f}{:>9.2f}", work, us, us < 100 ? 2 : 0, rival,
               rival_us, rival_us < 100 ? 2 : 0, ratio);
    if (target != 0) {
      row.update({{"target", target}, {"met", ratio >= target}});
      fmt::print("{:>8} {}", target, ratio >= target ? "met" : "MISSED");
    }
    fmt::print("\n");
    std::fflush(stdout);
    json_["rows"].push_back(std::move(row));
  }

  const Json& json() const { return json_; }

 private:
  Json json_;
};

// Shuffled pages of `memory`, taken as `layers` allocations. The memory must outlive the result.
IOBuf PagesOf(const IOBuf& memory, size_t page, size_t layers, int seed) {
  const Block& whole = *IOBufAccess::Refs(memory)[0].block;
  const size_t layer = memory.size() / layers;
  const auto layout = std::make_shared<PageLayout>(PageLayout{.piece_size = page});
  for (size_t i = 0; i < layers; ++i) {
    layout->allocations.push_back({whole.data + i * layer, whole.region});
  }
  for (size_t offset = 0; offset < layer; offset += page) layout->page_offsets.push_back(offset);
  std::shuffle(layout->page_offsets.begin(), layout->page_offsets.end(), std::mt19937(seed));
  auto* block = new OutsideBlock;
  block->location = whole.location;
  block->space = whole.space;
  block->capacity = layout->size();
  block->pages = layout.get();
  block->keep_alive = layout;
  return IOBufAccess::Wrap(block, 0, block->capacity);
}

std::byte* DataOf(const IOBuf& buffer) { return static_cast<std::byte*>(buffer.part(0).data); }

// Calls `visit` with each run that is contiguous in both buffers.
template <typename F>
Status ForEachRun(const IOBuf& destination, const IOBuf& source, F visit) {
  SegmentCursor from(source);
  for (SegmentCursor to(destination); !to.done();) {
    const Segment target = to.Next(from.PeekSize());
    GDRPC_RETURN_IF_ERROR(visit(target.data, from.Next(target.size).data, target.size));
  }
  return {};
}

// Makes `count` copies, `depth` at a time. It spins while it waits, as the I/O loops do, and as
// cuStreamSynchronize does for the rival.
Status CopyInPool(Gpu& gpu, const IOBuf& to, const IOBuf& from, size_t count, size_t depth) {
  std::atomic<size_t> ended{0};
  Status failure;
  for (size_t started = 0; ended != count; std::this_thread::yield()) {
    for (; started < std::min(count, ended + depth); ++started) {
      gpu.Copy(to, from, [&](Status status) {
        if (!status.ok()) failure = std::move(status);
        ++ended;
      });
    }
  }
  return failure;
}

struct Case {
  enum Paged { kNeither = 0, kSource = 1, kDestination = 2, kBoth = 3 };

  std::string name;
  const IOBuf& to;
  const IOBuf& from;
  Paged paged = kNeither;
  size_t page = 0;
  double target = 0;       // Against one contiguous copy.
  double loop_target = 0;  // Against a copy for each page.
  size_t layers = 1;
  size_t copies = 1;  // In one timed run,
  size_t depth = 1;   // and how many of them at a time.
};

// Sources hold the same random bytes in device and in pinned memory.
class CopyBench {
 public:
  CopyBench(Gpu& gpu, Stream stream, Report& report)
      : gpu_(gpu), stream_(std::move(stream)), report_(report) {}

  Status Run(size_t size) {
    GDRPC_RETURN_IF_ERROR(Prepare(size));
    const IOBuf small_to = device_to_.slice(0, 4 * kKiB);
    const IOBuf small_from = device_from_.slice(0, 4 * kKiB);
    std::vector<Case> cases;
    for (const size_t page : {64 * kKiB, 4 * kKiB}) {
      const auto name = [&](const char* work) {
        return fmt::format("{}, {}", work, FormatSize(page));
      };
      const double target = page == 4 * kKiB ? 0.7 : 0.9;
      for (const Case& one : std::initializer_list<Case>{
               {name("D2D gather"), device_to_, device_from_, Case::kSource, page, target, 100},
               {name("D2D scatter"), device_to_, device_from_, Case::kDestination, page, target,
                100},
               {name("D2D pages to pages"), device_to_, device_from_, Case::kBoth, page},
               {name("D2D gather, 4 at a time"), device_to_, device_from_, Case::kSource, page, 0,
                0, 1, 16, 4},
               {name("D2H gather"), pinned_to_, device_from_, Case::kSource, page, 0.9},
               {name("H2D scatter"), device_to_, pinned_from_, Case::kDestination, page, 0.9}}) {
        cases.push_back(one);
      }
    }
    for (const size_t page : {4 * kKiB, size_t{256}}) {
      cases.push_back({fmt::format("D2D pages to pages, 16 layers, {}", FormatSize(page)),
                       device_to_, device_from_, Case::kBoth, page, 0, 0, 16});
    }
    cases.push_back({"D2D contiguous", device_to_, device_from_});
    cases.push_back({.name = "D2D contiguous, 4 at a time",
                     .to = device_to_,
                     .from = device_from_,
                     .copies = 16,
                     .depth = 4});
    cases.push_back(
        {.name = "D2D, 4 KiB in all", .to = small_to, .from = small_from, .copies = 50});
    for (const Case& one : cases) GDRPC_RETURN_IF_ERROR(Measure(one));
    return {};
  }

 private:
  Status Prepare(size_t size) {
    GDRPC_ASSIGN_OR_RETURN(device_to_, gpu_.device_pool().Allocate(size));
    GDRPC_ASSIGN_OR_RETURN(device_from_, gpu_.device_pool().Allocate(size));
    GDRPC_ASSIGN_OR_RETURN(pinned_to_, gpu_.pinned_pool().Allocate(size));
    GDRPC_ASSIGN_OR_RETURN(pinned_from_, gpu_.pinned_pool().Allocate(size));
    std::generate_n(reinterpret_cast<uint64_t*>(DataOf(pinned_from_)), size / 8,
                    std::mt19937_64(1));
    return CopyPlainly(device_from_, pinned_from_, 1);
  }

  Status CopyPlainly(const IOBuf& to, const IOBuf& from, size_t count) {
    for (size_t i = 0; i < count; ++i) {
      GDRPC_RETURN_IF_ERROR(ForEachRun(to, from, [&](void* target, void* origin, size_t size) {
        return stream_.Copy(target, origin, size);
      }));
    }
    return stream_.Synchronize();
  }

  // So that the check sees the stream pool's work, and not the rival's.
  Status Wipe(const IOBuf& memory) {
    if (memory.has_device_memory()) {
      GDRPC_RETURN_IF_ERROR(stream_.Fill(DataOf(memory), 0, memory.size()));
    } else {
      std::memset(DataOf(memory), 0, memory.size());
    }
    return stream_.Synchronize();
  }

  Status Measure(const Case& one) {
    const auto side = [&](const IOBuf& memory, Case::Paged which) {
      return (one.paged & which) != 0 ? PagesOf(memory, one.page, one.layers, which) : memory;
    };
    const IOBuf to = side(one.to, Case::kDestination);
    const IOBuf from = side(one.from, Case::kSource);
    // Where copies overlap, the rival queues them all.
    GDRPC_ASSIGN_OR_RETURN(const double contiguous, Median([&]() -> Status {
                             if (one.depth > 1) return CopyPlainly(one.to, one.from, one.copies);
                             for (size_t i = 0; i < one.copies; ++i) {
                               GDRPC_RETURN_IF_ERROR(CopyPlainly(one.to, one.from, 1));
                             }
                             return {};
                           }));
    GDRPC_RETURN_IF_ERROR(Wipe(one.to));
    GDRPC_ASSIGN_OR_RETURN(const double pooled, Median([&] {
                             return CopyInPool(gpu_, to, from, one.copies, one.depth);
                           }));
    GDRPC_RETURN_IF_ERROR(Check(one, to, from));
    const auto copies = static_cast<double>(one.copies);
    report_.Add(one.name, pooled / copies, "one contiguous copy", contiguous / copies, one.target);
    if (one.loop_target == 0) return {};
    GDRPC_ASSIGN_OR_RETURN(const double loop, Time([&] { return CopyPlainly(to, from, 1); }));
    report_.Add(one.name, pooled, "a copy for each page", loop, one.loop_target);
    return {};
  }

  Status Check(const Case& one, const IOBuf& to, const IOBuf& from) {
    if (one.to.has_device_memory()) {
      GDRPC_RETURN_IF_ERROR(CopyPlainly(pinned_to_.slice(0, one.to.size()), one.to, 1));
    }
    return ForEachRun(to, from, [&](std::byte* target, std::byte* origin, size_t size) -> Status {
      const size_t offset = target - DataOf(one.to);
      const std::byte* wanted = DataOf(pinned_from_) + (origin - DataOf(one.from));
      if (std::memcmp(DataOf(pinned_to_) + offset, wanted, size) == 0) return {};
      return Error(Code::kInternal, "{}: the bytes at offset {} are wrong", one.name, offset);
    });
  }

  Gpu& gpu_;
  IOBuf device_to_;
  IOBuf device_from_;
  IOBuf pinned_to_;
  IOBuf pinned_from_;
  Stream stream_;  // Its work ends before the buffers go.
  Report& report_;
};

Status TimeAllocators(Gpu& gpu, size_t size, Report& report) {
  constexpr int kPairs = 2000;
  const auto time = [](const AllocateAndFree& pair) {
    return Median([&]() -> Status {
      for (int i = 0; i < kPairs; ++i) GDRPC_RETURN_IF_ERROR(pair());
      return {};
    });
  };
  GDRPC_ASSIGN_OR_RETURN(const double pooled,
                         time([&] { return gpu.device_pool().Allocate(size).status(); }));
  return WithStreamOrderedAllocator(gpu, size, [&](const AllocateAndFree& pair) -> Status {
    GDRPC_ASSIGN_OR_RETURN(const double rival, time(pair));
    report.Add(fmt::format("allocate and free, {}", FormatSize(size)), pooled / kPairs,
               "cudaMallocAsync, free", rival / kPairs, 1);
    return {};
  });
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
  fmt::print("{} ({}): {} of shuffled pages, medians of {}{}\n", gpu->name(), gpu->device().model(),
             FormatSize(size), FLAGS_repeats,
             emulated ? "; emulated, so these are not performance figures" : "");
  Report report({{"device", gpu->device().model()}, {"emulated", emulated}, {"size", size}});
  GDRPC_ASSIGN_OR_RETURN(Stream stream, gpu->device().CreateStream());
  GDRPC_RETURN_IF_ERROR(CopyBench(*gpu, std::move(stream), report).Run(size));
  for (const size_t block : {64 * kKiB, 8 * kMiB}) {
    GDRPC_RETURN_IF_ERROR(TimeAllocators(*gpu, block, report));
  }
  if (FLAGS_json) fmt::print("{}\n", report.json().dump());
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
