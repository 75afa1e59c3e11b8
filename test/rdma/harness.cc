#include <algorithm>
#include <cstring>

#include <gdrpc/butil/block.h>
#include <gdrpc/test/rdma/harness.h>

namespace gdrpc::rdma {
namespace {

// A prime, so that a lost or repeated message cannot line up with the stream again.
constexpr size_t kPeriod = 65521;

// At least a period of the bytes that every message lane carries, from `offset` on.
const char* StreamAt(size_t offset) {
  static const std::string twice = RandomBytes(kPeriod, 0) + RandomBytes(kPeriod, 0);
  return &twice[offset % kPeriod];
}

}  // namespace

std::string RandomBytes(size_t size, unsigned seed) {
  std::string bytes(size, 0);
  char* const out = bytes.data();
  uint64_t state = seed;
  for (size_t i = 0; i < size; ++i) {
    state = state * 6364136223846793005 + 1442695040888963407;
    out[i] = static_cast<char>(state >> 56);
  }
  return bytes;
}

Memory::Memory(size_t size, size_t skew, bool writable) {
  constexpr size_t kPage = 4096;
  const std::shared_ptr<void> pages(
      std::aligned_alloc(kPage, (skew + size + kPage) / kPage * kPage), std::free);
  region_ = std::make_unique<Region>(std::span(static_cast<std::byte*>(pages.get()) + skew, size),
                                     Location::Host(), nullptr, pages, writable);
}

Memory::Memory(const std::shared_ptr<Gpu>& gpu, DeviceMemory memory, size_t skew) {
  const std::span range(memory.data() + skew, memory.size() - skew);
  region_ = std::make_unique<Region>(range, Location::Device(gpu->ordinal()), gpu.get(),
                                     std::make_shared<DeviceMemory>(std::move(memory)));
}

IOBuf Memory::Slice(size_t offset, size_t size) {
  auto* block = new OutsideBlock;
  block->location = region_->location();
  block->data = data();
  block->capacity = this->size();
  block->region = region_.get();
  block->space = region_->space();
  return IOBufAccess::Wrap(block, offset, size);
}

void* Memory::Backing() const {
  return region_->location().on_device() ? EmulatedDevice::Backing(data(), size()) : data();
}

void Memory::Set(const std::string& bytes) { std::memcpy(Backing(), bytes.data(), bytes.size()); }

std::string Memory::Get() {
  if (region_->space() != nullptr) {
    Latch flushed;
    region_->space()->FlushRemoteWrites([&](const Status& status) {
      EXPECT_OK(status);
      flushed.Open();
    });
    flushed.Wait();
  }
  return {static_cast<const char*>(Backing()), size()};
}

void Peer::Send(size_t count, size_t longest, size_t batch) {
  messages_left += count;
  longest_message = longest;
  messages_per_flush = batch;
  OnWritable();
}

void Peer::OnWritable() {
  EXPECT_OK(failure);
  endpoint->Write(unsent);
  while (unsent.empty() && messages_left != 0) {
    if (messages_left-- % messages_per_flush == 0) endpoint->Flush();
    const size_t size = 1 + random() % longest_message;
    unsent.append(StreamAt(produced), size);
    produced += size;
    endpoint->Write(unsent);
  }
  endpoint->Flush();
}

void Peer::OnBytes(std::span<const std::byte> bytes) {
  EXPECT_OK(failure);
  EXPECT_EQ(std::memcmp(bytes.data(), StreamAt(received), bytes.size()), 0) << "at " << received;
  received += bytes.size();
  if (on_event) on_event();
}

void Peer::OnChunksSent(size_t count) { chunks_sent += count; }

void Peer::OnChunkReceived(uint32_t tag, size_t length) {
  chunks.emplace_back(tag, length);
  if (on_event) on_event();
}

void Peer::OnFailed(Status status) {
  EXPECT_OK(failure) << "a second failure: " << status;
  failure = std::move(status);
}

// With no spinning, every pause goes through arming and the completion channel.
RdmaTest::RdmaTest() : loop_(Must(EventLoop::Start("rdma-test", Duration(0)))) {}

void RdmaTest::TearDown() {
  OnLoop([&] {
    a_.endpoint.reset();
    b_.endpoint.reset();
  });
  memory_.clear();
  if (!fabric_) return;
  EXPECT_THAT(fabric_->violations(), testing::IsEmpty());
  EXPECT_EQ(fabric_->live_objects(), sim::LiveObjects());
}

void RdmaTest::Simulate(std::vector<sim::Nic> nics, sim::FabricOptions settings) {
  fabric_.emplace(std::move(nics), settings);
  options_.verbs_library = options_.mlx5_library = sim::Fabric::library_path();
}

void RdmaTest::Create() {
  const std::vector<Route> routes = Routes();
  OnLoop([&] {
    a_ = Peer();
    b_ = Peer();
  });
  a_.endpoint = Must(Endpoint::Create(routes.front(), options_));
  b_.endpoint = Must(Endpoint::Create(routes.back(), options_));
}

void RdmaTest::Connect() {
  ASSERT_OK(a_.endpoint->Connect(b_.endpoint->info()));
  ASSERT_OK(b_.endpoint->Connect(a_.endpoint->info()));
}

void RdmaTest::Start(Peer& peer) {
  OnLoop([&] { ASSERT_OK(peer.endpoint->Start(*loop_, &peer)); });
}

void RdmaTest::Link() {
  Create();
  Connect();
  Start(a_);
  Start(b_);
}

Memory& RdmaTest::Registered(Peer& peer, Memory memory) {
  Memory& kept = Keep(std::move(memory));
  EXPECT_OK(peer.endpoint->route().nic->Register(kept.region()).status());
  return kept;
}

const std::shared_ptr<Gpu>& RdmaTest::gpu() {
  if (gpu_ == nullptr) {
    gpu_ = Must(gpus_.emplace(GpuOptions{.backend = GpuBackend::kEmulated}).Open(0));
    if (fabric_) attachment_.emplace(*fabric_, gpu_->device());
  }
  return gpu_;
}

void RdmaTest::OnLoop(const std::function<void()>& function) {
  Latch done;
  ASSERT_TRUE(loop_->Post([&] {
    function();
    done.Open();
  }));
  done.Wait();
}

bool RdmaTest::Await(const std::function<bool()>& condition) {
  return test::Eventually([&] {
    bool holds = false;
    OnLoop([&] { holds = condition(); });
    return holds;
  });
}

void RdmaTest::Exchange(size_t count, size_t longest, size_t batch) {
  OnLoop([&] {
    a_.Send(count, longest, batch);
    b_.Send(count, longest, batch);
  });
  ASSERT_TRUE(Await([&] {
    return (a_.HasAllOf(b_) && b_.HasAllOf(a_)) || !a_.failure.ok() || !b_.failure.ok();
  }));
  OnLoop([&] {
    EXPECT_OK(a_.failure);
    EXPECT_OK(b_.failure);
  });
}

void RdmaTest::Move(const IOBuf& source, const IOBuf& destination, uint32_t tag) {
  size_t wanted = 0;
  bool posted = false;
  OnLoop([&] {
    wanted = b_.chunks.size() + 1;
    posted = b_.endpoint->PostReceive(destination) && a_.endpoint->PostSend(source, tag);
    b_.endpoint->Flush();
    a_.endpoint->Flush();
  });
  ASSERT_TRUE(posted);
  ASSERT_TRUE(Await([&] {
    return (b_.chunks.size() == wanted && a_.chunks_sent == wanted) || !a_.failure.ok();
  }));
  ASSERT_OK(a_.failure);
  EXPECT_EQ(b_.chunks.back(), std::make_pair(tag, source.size()));
}

Status RdmaTest::FailureOf(Peer& peer) {
  EXPECT_TRUE(Await([&] { return !peer.failure.ok(); }));
  return peer.failure;
}

void RdmaTest::CloseAndDrain(Peer& peer) {
  OnLoop([&] {
    peer.endpoint->Close();
    peer.endpoint->Close();
    EXPECT_EQ(peer.drained, 0);
  });
  ASSERT_TRUE(Await([&] { return peer.drained == 1; }));
}

}  // namespace gdrpc::rdma
