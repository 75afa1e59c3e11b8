#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>

#include <google/protobuf/wrappers.pb.h>

#include <gdrpc/butil/iobuf_copy.h>
#include <gdrpc/butil/iobuf_stream.h>
#include <gdrpc/butil/memory_space.h>
#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/test/support/expect.h>

namespace gdrpc {
namespace {

using test::Must;

std::string RandomBytes(std::mt19937& random, size_t size) {
  std::string bytes(size, '\0');
  std::generate(bytes.begin(), bytes.end(), [&] { return static_cast<char>(random()); });
  return bytes;
}

std::string Text(const IOBuf& buffer) { return Must(buffer.to_string()); }

IOBuf Writable(std::string_view bytes) {
  IOBuf buffer = Must(IOBuf::Allocate(bytes.size()));
  EXPECT_OK(buffer.copy_from(bytes.data(), bytes.size()));
  return buffer;
}

// A GPU whose addresses are those of host strings with a high bit set, so the CPU faults on them.
class FakeGpu : public MemorySpace {
 public:
  IOBuf Wrap(std::string& bytes) {
    auto* block = new OutsideBlock;
    block->location = Location::Device(1);
    block->space = this;
    block->data = reinterpret_cast<std::byte*>(reinterpret_cast<uintptr_t>(bytes.data()) | kTag);
    block->capacity = bytes.size();
    return IOBufAccess::Wrap(block, 0, bytes.size());
  }

  void Copy(IOBuf destination, IOBuf source, Done done) override {
    ++submissions;
    for (SegmentCursor to(destination), from(source); !to.done();) {
      const Segment target = to.Next(from.PeekSize());
      std::memcpy(Untagged(target.data), Untagged(from.Next(target.size).data), target.size);
    }
    destination.clear();
    source.clear();
    done(outcome);
  }

  std::string_view name() const override { return "fake"; }
  RemoteWrites remote_writes() const override { return RemoteWrites::kVisible; }
  void FlushRemoteWrites(Done done) override { done({}); }
  Result<UniqueFd> ExportDmaBuf(std::span<std::byte>) override { return Status(); }
  Result<std::vector<std::span<std::byte>>> SplitAtMappings(std::span<std::byte>) override {
    return Status();
  }
  Result<std::byte*> PinnableAddress(std::byte*) override { return Status(); }

  int submissions = 0;
  Status outcome;

 private:
  static constexpr uintptr_t kTag = uintptr_t{1} << 55;
  static void* Untagged(void* address) {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & ~kTag);
  }
};

// Random operations on a few buffers that share host and device blocks, each beside a string.
TEST(IOBuf, M1_MatchesAStringUnderRandomOperations) {
  for (unsigned seed = 1; seed <= 8; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    FakeGpu gpu;
    std::string noise = RandomBytes(random, 80000);
    int adopted = 0;
    {
      IOBuf buffers[4];
      std::string models[4];
      for (int step = 0; step < 2000; ++step) {
        const size_t a = random() % 4;
        const size_t b = random() % 4;
        IOBuf& buffer = buffers[a];
        std::string& model = models[a];
        // Mostly within the buffer, and sometimes past its end.
        const size_t n = random() % (model.size() + model.size() / 8 + 2);
        const size_t clamped = std::min(n, model.size());
        const size_t start = random() % 1000;
        const std::string_view fresh(&noise[start], random() % (2U << random() % 16));
        switch (model.size() > 200000 ? 7 : random() % 12) {
          case 0:
          case 1:
            buffer.append(fresh);
            model += fresh;
            break;
          case 2:
            ++adopted;
            buffer.append(IOBuf::Adopt(fresh.data(), fresh.size(), [&] { --adopted; }));
            model += fresh;
            break;
          case 3:
            buffer.append(gpu.Wrap(noise).slice(start, fresh.size()));
            model += fresh;
            break;
          case 4:
            buffer.append(buffers[b]);
            model += models[b];
            break;
          case 5:
            buffers[b].append(buffer.cut(n));
            models[b] += std::exchange(model, model.substr(clamped)).substr(0, n);
            break;
          case 6:
            buffers[b] = buffer.slice(n, fresh.size());
            models[b] = model.substr(clamped, fresh.size());
            break;
          case 7:
            buffer.pop_front(n);
            model.erase(0, n);
            break;
          case 8:
            buffer.pop_back(n);
            model.resize(model.size() - clamped);
            break;
          case 9:
            buffer = buffers[b];
            model = models[b];
            break;
          case 10:
            std::swap(buffer, buffers[b]);
            model.swap(models[b]);
            break;
          default: {
            std::string tail(model.size() - clamped, '\0');
            ASSERT_OK(buffer.copy_to(tail.data(), tail.size(), clamped));
            ASSERT_TRUE(tail == model.substr(clamped)) << "step " << step;
          }
        }
        for (int i = 0; i < 4; ++i) ASSERT_TRUE(Text(buffers[i]) == models[i]) << "step " << step;
      }
    }
    EXPECT_EQ(adopted, 0);
  }
}

TEST(IOBuf, ReleasesOnceAfterTheLastReference) {
  int released = 0;
  IOBuf whole = IOBuf::Adopt("abcdef", 6, [&] { ++released; });
  IOBuf middle = whole.slice(2, 2);
  whole.clear();
  middle.pop_front(1);
  EXPECT_EQ(released, 0);
  middle.pop_back(1);
  EXPECT_EQ(released, 1);
  EXPECT_TRUE(IOBuf::Adopt("", 0, [&] { ++released; }).empty());
  EXPECT_EQ(released, 2);
}

TEST(IOBuf, TakesABufferThatItsOwnReleaseCallbackOwns) {
  auto owned = std::make_shared<IOBuf>("inner");
  IOBuf& inner = *owned;
  IOBuf buffer = IOBuf::Adopt("outer", 5, [owned = std::move(owned)] { owned->clear(); });
  buffer = std::move(inner);
  EXPECT_EQ(Text(buffer), "inner");
}

TEST(IOBuf, ThreadsShareBlocksAndAppendWithoutDisturbingOneAnother) {
  for (int round = 0; round < 50; ++round) {
    std::atomic<int> released = 0;
    IOBuf shared = IOBuf::Adopt("a", 1, [&] { ++released; });
    shared.append("b");
    std::vector<std::thread> threads;
    for (const char* suffix : {"1", "2", "3"}) {
      threads.emplace_back([suffix, mine = shared]() mutable {
        mine.append(suffix);
        EXPECT_EQ(Text(mine), std::string("ab") + suffix);
      });
    }
    shared.clear();
    for (std::thread& thread : threads) thread.join();
    EXPECT_EQ(released, 1);
  }
}

TEST(IOBuf, KeepsTheUsersPartsAndMergesItsOwn) {
  char bytes[] = "abcdef";
  IOBuf buffer = IOBuf::Adopt(bytes, 6);
  IOBuf rejoined = buffer.cut(2);
  rejoined.append(buffer);
  ASSERT_EQ(rejoined.part_count(), 2U);
  EXPECT_EQ(rejoined.part(1).data, bytes + 2);
  EXPECT_EQ(rejoined.part(1).size, 4U);
  EXPECT_EQ(rejoined.part(2).size, 0U);

  IOBuf grown;
  for (int i = 0; i < 100000; ++i) grown.append("x");
  EXPECT_LT(grown.part_count(), 10U);
  IOBuf front = grown.cut(7);
  front.append(grown.cut(7));
  EXPECT_EQ(front.part_count(), 1U);
}

TEST(IOBuf, AllocatesOneAlignedPartOrSaysWhyNot) {
  for (const size_t size : {1, 512, 513, 8192, 65536, 65537, 1 << 20}) {
    const IOBuf buffer = Must(IOBuf::Allocate(size));
    ASSERT_EQ(buffer.part(0).size, size);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.part(0).data) % IOBuf::kAlignment, 0U);
    std::memset(buffer.part(0).data, 1, size);
  }
  EXPECT_TRUE(Must(IOBuf::Allocate(0)).empty());
  EXPECT_FAILS(IOBuf::Allocate(SIZE_MAX), Code::kOutOfMemory);
}

TEST(IOBuf, SizesAre64Bit) {
  const size_t huge = size_t{5} << 30;
  IOBuf buffer = IOBuf::Adopt("never read", huge);
  buffer.append(buffer);
  EXPECT_EQ(buffer.cut(huge + 1).size(), huge + 1);
  EXPECT_EQ(buffer.slice(1, SIZE_MAX).size(), huge - 2);
}

TEST(IOBuf, PrintsHostBytesAndLeavesDeviceBytesAlone) {
  FakeGpu gpu;
  std::string on_gpu(2048, 'g');
  IOBuf buffer("a\n");
  EXPECT_FALSE(buffer.has_device_memory());
  buffer.append(gpu.Wrap(on_gpu));
  EXPECT_TRUE(buffer.has_device_memory());
  EXPECT_EQ(testing::PrintToString(buffer), R"(2 KiB [host 2 B "a\n"] [device:1 2 KiB])");
  for (int i = 0; i < 3; ++i) buffer.append(buffer);
  EXPECT_TRUE(testing::PrintToString(buffer).ends_with("] and 8 more parts"));
}

TEST(Copy, RefusesBadRangesAndReadOnlyDestinationsBeforeAnyByteMoves) {
  IOBuf buffer = Writable("abc");
  char out[4];
  EXPECT_FAILS(buffer.copy_to(out, 2, 2), Code::kInvalidArgument, "2 bytes at offset 2");
  EXPECT_FAILS(buffer.copy_from(out, 2, SIZE_MAX), Code::kInvalidArgument);
  EXPECT_FAILS(Copy(buffer, IOBuf("abcd")), Code::kSizeMismatch, "4 bytes");
  for (const IOBuf& read_only : {IOBuf("d"), IOBuf::Adopt("d", 1)}) {
    IOBuf destination = buffer;
    destination.append(read_only);
    EXPECT_FAILS(Copy(destination, IOBuf("wxyz")), Code::kInvalidArgument, "read-only at byte 3");
  }
  EXPECT_EQ(Text(buffer), "abc");
}

TEST(Copy, MakesOneSubmissionPerGpuAndReportsAFailure) {
  FakeGpu gpus[2];
  std::string first = "1111", second = "2222", third = "3333";
  IOBuf source("abc");
  source.append(gpus[0].Wrap(first));
  source.append("defgh");
  IOBuf destination = gpus[0].Wrap(second);
  destination.append(Writable("...."));
  destination.append(gpus[1].Wrap(third));
  ASSERT_OK(Copy(destination, source));
  EXPECT_EQ(gpus[0].submissions, 1);
  EXPECT_EQ(gpus[1].submissions, 1);
  EXPECT_EQ(Text(destination), "abc1111defgh");
  gpus[0].outcome = {Code::kDeviceFailed, "fell off the bus"};
  EXPECT_FAILS(Copy(destination, source), Code::kDeviceFailed, "bus");
}

TEST(Copy, DropsBothBuffersBeforeItSaysDone) {
  for (const size_t size : {1, 2}) {
    char target = 0;
    std::string log;
    CopyAsync(IOBuf::Adopt(&target, 1, [&] { log += "release "; }),
              IOBuf::Adopt("xy", size, [&] { log += "release "; }),
              [&](const Status& status) { log += status.ok() ? "ok" : "failed"; });
    EXPECT_EQ(log, size == 1 ? "release release ok" : "release release failed");
  }
}

// Slices of random page lists, beside the address of each byte as four plain loops give it.
TEST(SegmentCursor, MatchesANaiveExpansionOfPageLists) {
  std::mt19937 random(1);
  std::string memory = RandomBytes(random, 3 * 1024);
  auto* base = reinterpret_cast<std::byte*>(memory.data());
  for (int round = 0; round < 500; ++round) {
    PageLayout layout;
    layout.piece_size = 1 + random() % 8;
    layout.pieces_per_page = 1 + random() % 3;
    layout.piece_stride = layout.piece_size + random() % 4;
    for (size_t i = random() % 5; i < 5; ++i) layout.page_offsets.push_back(random() % 16 * 64);
    for (size_t i = random() % 3; i < 3; ++i) layout.allocations.push_back({base + i * 1024});
    std::vector<std::byte*> all;
    for (const PageLayout::Allocation& allocation : layout.allocations) {
      for (const size_t page : layout.page_offsets) {
        for (size_t piece = 0; piece < layout.pieces_per_page; ++piece) {
          std::byte* start = allocation.base + page + piece * layout.piece_stride;
          for (size_t i = 0; i < layout.piece_size; ++i) all.push_back(start + i);
        }
      }
    }
    ASSERT_EQ(layout.size(), all.size());
    auto* block = new OutsideBlock;
    block->pages = &layout;
    const IOBuf pages = IOBufAccess::Wrap(block, 0, all.size());
    ASSERT_EQ(pages.part(0).data, nullptr);

    IOBuf buffer;
    std::vector<std::byte*> expected;
    for (int slices = 0; slices < 3; ++slices) {
      const size_t offset = random() % all.size();
      const size_t size = random() % (all.size() - offset + 1);
      buffer.append(pages.slice(offset, size));
      expected.insert(expected.end(), all.data() + offset, all.data() + offset + size);
      if (random() % 2 == 0) continue;
      buffer.append(IOBuf::Adopt(base, 1));
      expected.push_back(base);
    }
    std::vector<std::byte*> walked;
    std::string bytes;
    for (SegmentCursor cursor(buffer); !cursor.done();) {
      const size_t limit = 1 + random() % 10;
      const size_t whole = cursor.PeekSize();
      const Segment segment = cursor.Next(limit);
      ASSERT_EQ(segment.size, std::min(whole, limit));
      for (size_t i = 0; i < segment.size; ++i) walked.push_back(segment.data + i);
      bytes.append(reinterpret_cast<char*>(segment.data), segment.size);
    }
    ASSERT_TRUE(walked == expected) << "round " << round;
    ASSERT_EQ(Text(buffer), bytes);
  }
}

TEST(IOBufStream, CarriesProtobufMessagesAcrossBlocks) {
  std::mt19937 random(1);
  for (const size_t size : {0, 1, 511, 512, 70000, 300000}) {
    google::protobuf::BytesValue sent;
    sent.set_value(RandomBytes(random, size));
    IOBuf wire("head");
    IOBufOutputStream out(&wire);
    ASSERT_TRUE(sent.SerializeToZeroCopyStream(&out));
    EXPECT_EQ(static_cast<size_t>(out.ByteCount()), sent.ByteSizeLong());
    ASSERT_TRUE(Text(wire) == "head" + sent.SerializeAsString());

    IOBuf scattered;
    for (wire.pop_front(4); !wire.empty();) {
      scattered.append(Writable(Text(wire.cut(1 + random() % 999))));
    }
    IOBufInputStream in(scattered);
    google::protobuf::BytesValue received;
    ASSERT_TRUE(received.ParseFromZeroCopyStream(&in));
    EXPECT_TRUE(received.value() == sent.value());
  }
}

TEST(IOBufStream, SkipsBacksUpAndEndsAtDeviceMemory) {
  FakeGpu gpu;
  std::string on_gpu = "gpu";
  IOBuf buffer = Writable("abc");
  buffer.append(Writable("defg"));
  buffer.append(gpu.Wrap(on_gpu));
  IOBufInputStream in(buffer);
  const auto next = [&] {
    const void* data = nullptr;
    int size = 0;
    return in.Next(&data, &size) ? std::string(static_cast<const char*>(data), size) : "end";
  };
  ASSERT_TRUE(in.Skip(4));
  EXPECT_EQ(next(), "efg");
  in.BackUp(2);
  EXPECT_EQ(in.ByteCount(), 5);
  EXPECT_EQ(next(), "fg");
  EXPECT_FALSE(in.Skip(1));
  EXPECT_EQ(next(), "end");
  EXPECT_EQ(in.ByteCount(), 7);
}

}  // namespace
}  // namespace gdrpc
