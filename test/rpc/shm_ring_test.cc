// The ring and the claim words by themselves.

#include <random>

#include <gdrpc/rpc/transport/shm/ring.h>
#include <gdrpc/test/rpc/pattern.h>
#include <gdrpc/test/support/expect.h>

namespace gdrpc::shm {
namespace {

using test::Must;

class ShmRing : public testing::Test {
 protected:
  // Up to `most` bytes of the next record.
  std::string Read(size_t most = SIZE_MAX) {
    std::string buffer(kMaxRecordSize, '\0');
    const size_t size = reader.CopyTo(reinterpret_cast<std::byte*>(buffer.data())).size();
    reader.Consume(size - std::min(size, most));
    return buffer.substr(0, std::min(size, most));
  }

  const Segment segment = Must(MapSegment(Must(CreateSegmentFile()).get()));
  Half& half = segment->to_server;
  RingWriter writer{half};
  RingReader reader{half};
};

TEST_F(ShmRing, BothStreamsArriveWholeThroughManyLaps) {
  std::mt19937_64 random(1);
  const std::string sent[] = {test::Pattern(1, 20 * kRingSize), test::Pattern(2, 20 * kRingSize)};
  IOBuf waiting[2];
  size_t queued[2] = {};
  std::string received[2];
  int refusals = 0;
  for (size_t step = 0; received[0].size() + received[1].size() < 40 * kRingSize; ++step) {
    const size_t stream = random() % 2;
    const size_t size = random() % (size_t{1} << random() % 17) + 1;
    // The writer and the reader are ahead by turns.
    if (random() % 4 < (step / 200 % 2 == 0 ? 3 : 1)) {
      const std::string_view more = std::string_view{sent[stream]}.substr(queued[stream], size);
      waiting[stream].append(more);
      queued[stream] += more.size();
      if (waiting[stream].empty()) continue;
      refusals += writer.Write(static_cast<Stream>(stream), waiting[stream]) ? 0 : 1;
    } else if (reader.Ready()) {
      received[static_cast<size_t>(reader.stream())] += Read(size);
    }
    ASSERT_FALSE(writer.broken() || reader.broken());
  }
  EXPECT_GT(refusals, 0);
  EXPECT_TRUE(received[0] == sent[0] && received[1] == sent[1]);
  EXPECT_FALSE(reader.Ready());
}

TEST_F(ShmRing, OldBytesThatLookLikeTheNextRecordAreNotOne) {
  // The second record ends its lap, and the third is one line long. The fourth is then expected
  // where the first had its second line.
  const uint64_t forged = uint64_t{4} << 32 | 1;
  std::string bytes(kShortLap / 2, '\0');
  std::memcpy(&bytes[kLineSize - kRecordHeaderSize], &forged, sizeof(forged));
  for (const std::string& record : {bytes, bytes, std::string("x")}) {
    IOBuf buffer(record);
    ASSERT_TRUE(writer.Write(Stream::kMessages, buffer) && reader.Ready());
    ASSERT_EQ(Read(), record);
  }
  ASSERT_EQ(half.consumed, kRingSize + kLineSize);
  EXPECT_FALSE(reader.Ready());
  EXPECT_FALSE(reader.broken());
}

TEST_F(ShmRing, ImpossibleRecordsAreRefused) {
  for (const uint64_t rest : {size_t{0}, kMaxRecordSize, size_t{0xffffff}, size_t{2} << 24 | 1}) {
    RingReader fresh(half);
    RecordHeader(half, 0) = uint64_t{1} << 32 | rest;
    EXPECT_FALSE(fresh.Ready());
    EXPECT_TRUE(fresh.broken()) << rest;
  }
}

TEST_F(ShmRing, ImpossibleReadPositionsAreRefused) {
  for (const uint64_t consumed : {uint64_t{1}, kRingSize + kLineSize, UINT64_MAX - 63}) {
    RingWriter fresh(half);
    half.consumed = consumed;
    IOBuf bytes(std::string(2 * kRingSize, 'x'));
    while (fresh.Write(Stream::kMessages, bytes)) {
    }
    EXPECT_TRUE(fresh.broken()) << consumed;
    EXPECT_GT(bytes.size(), kRingSize);
  }
}

TEST_F(ShmRing, WhoeverClaimsAChunkFirstHasIt) {
  EXPECT_TRUE(Claim(half, 0).Take());
  EXPECT_FALSE(Claim(half, 0).Withdraw());
  // The same word, one round later.
  EXPECT_FALSE(Claim(half, kDepth).withdrawn());
  EXPECT_TRUE(Claim(half, kDepth).Withdraw());
  EXPECT_TRUE(Claim(half, kDepth).withdrawn());
  EXPECT_FALSE(Claim(half, kDepth).Take());
}

}  // namespace
}  // namespace gdrpc::shm
