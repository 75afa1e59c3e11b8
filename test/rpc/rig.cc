#include <cstdlib>

#include <gdrpc/butil/block.h>
#include <gdrpc/gpu/emulated_device.h>
#include <gdrpc/test/rpc/rig.h>

namespace gdrpc::test {
namespace {

constexpr char kFreeze[] = "test.Rig/Freeze";

bool Required(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && std::string_view(value) == "1";
}

Status Echo(ServerCall& call) {
  call.response() = call.request();
  call.response_attachment() = std::move(call.request_attachment());
  return {};
}

}  // namespace

void AsyncCall::Start(const Channel& channel, std::string_view method, std::string_view request) {
  state_ = std::make_shared<State>();
  channel.Call(method, *this, request, &state_->response, [state = state_](const Status& status) {
    EXPECT_EQ(++state->ends, 1) << "a call ended twice";
    state->outcome.Put(status);
  });
}

Status AsyncCall::Wait() { return state_->outcome.Take(); }

std::function<void()> Stall::Waiter() const {
  return [state = state_] {
    state->held.Put(true);
    state->opened.Take();
  };
}

void Stall::Open() {
  if (state_ != nullptr) state_->opened.Put(true);
}

void SelectGpu(Backend gpu, RuntimeOptions& options) {
  options.gpu = OptionsFor(gpu);
  // Regions are registered whole, which takes a while on soft-RoCE.
  options.host_pool.region_size = 8 * kMiB;
  options.gpu.device_pool.region_size = 8 * kMiB;
  options.gpu.pinned_pool.region_size = 8 * kMiB;
}

void Rig::SetUp() {
  nics = {{.name = "client_nic"}, {.name = "server_nic"}};
  channel_options.transport = TransportOf(GetParam().network);
  // Otherwise a client that demands nothing would get shared memory.
  if (simulated()) serving_options.transport = TransportKind::kRdma;
  for (RuntimeOptions* options : {&client_options, &server_options}) {
    SelectGpu(GetParam().gpu, *options);
    // A busy machine must not trip these. Tests of the limits set their own.
    options->timeout = std::max<std::chrono::nanoseconds>(options->timeout, 120s);
    options->grace = std::max<std::chrono::nanoseconds>(options->grace, 20s);
    options->probe_timeout = 20s;
    options->connect_timeout = 60s;
    if (!simulated()) continue;
    options->rdma.verbs_library = options->rdma.mlx5_library = sim::Fabric::library_path();
    options->rdma.devices = nics[options == &server_options ? 1 : 0].name;
  }

  if (const std::string absent = WhyAbsent(GetParam().gpu); !absent.empty()) {
    ASSERT_FALSE(GetParam().gpu == Backend::kCuda && Required("GDRPC_TEST_REQUIRE_CUDA")) << absent;
    GTEST_SKIP() << absent;
  }
  if (!slow()) return;
  Runtime probe(client_options);
  if (const Status nic = Server(probe, {.transport = TransportKind::kRdma}).Start(":0");
      !nic.ok()) {
    ASSERT_FALSE(Required("GDRPC_TEST_REQUIRE_VERBS")) << nic;
    GTEST_SKIP() << nic;
  }
}

void Rig::SetDeviceChunks(size_t size, size_t in_window) {
  for (RuntimeOptions* options : {&client_options, &server_options}) {
    options->chunk_size = shm() ? std::max(size / 256, 4 * kKiB) : size;
    options->window = in_window * options->chunk_size;
  }
}

void Rig::Start() {
  if (simulated()) fabric_ = std::make_unique<sim::Fabric>(nics);
  client_ = std::make_unique<Runtime>(client_options);
  server_runtime_ = std::make_unique<Runtime>(server_options);
  for (Runtime* runtime : {client_.get(), server_runtime_.get()}) {
    Device& device = *Must(runtime->OpenDevice());
    if (simulated())
      attachments_.push_back(std::make_unique<sim::DeviceAttachment>(*fabric_, device));
  }
  StartServer("127.0.0.1:0");
  channel_ = Connect();
}

void Rig::StartServer(std::string_view address) {
  server_ = std::make_unique<Server>(*server_runtime_, serving_options);
  const auto hold = [this](ServerCall& call) {
    calls.Put(call.Defer());
    return Status();
  };
  const auto freeze = [this](ServerCall&) {
    freezes_.Take()();
    return Status();
  };
  server_->Handle(kEcho, Echo);
  server_->Handle(kEchoOnLoop, Echo, {}, {.on_loop = true});
  server_->Handle(kHold, hold);
  server_->Handle(kPlace, hold,
                  [this](Placement placement) { placements.Put(std::move(placement)); });
  server_->Handle(kFreeze, freeze, {}, {.on_loop = true});
  if (add_methods) add_methods(*server_);
  const Status status = server_->Start(address);
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

void Rig::RestartServer() {
  const std::string address = server_->address();
  server_.reset();
  StartServer(address);
}

void Rig::DestroyClientRuntime() { client_.reset(); }

void Rig::TearDown() {
  while (calls.size() != 0) calls.Take();
  while (placements.size() != 0) placements.Take();
  channel_.reset();
  for (const Runtime* runtime : {client_.get(), server_runtime_.get()}) {
    if (runtime == nullptr || HasFailure()) continue;
    EXPECT_TRUE(Eventually([&] {
      return BytesInUse(*runtime) == 0 && runtime->stats().connections == 0 &&
             runtime->stats().mapped_bytes == 0;
    })) << BytesInUse(*runtime)
        << " bytes and " << runtime->stats().connections << " connections";
  }
  client_.reset();
  server_.reset();
  server_runtime_.reset();
  attachments_.clear();
  if (fabric_ == nullptr || HasFailure()) return;
  EXPECT_EQ(fabric_->violations(), std::vector<std::string>());
  EXPECT_TRUE(Eventually([&] { return fabric_->live_objects() == sim::LiveObjects(); }, 30s))
      << fabric_->live_objects();
}

Stall Rig::FreezeServer() {
  // From the server's own runtime, so that it works while the client is frozen.
  Stall stall;
  freezes_.Put(stall.Waiter());
  const auto call = std::make_shared<Controller>();
  server_runtime()
      .Connect(server().address(), {.transport = TransportKind::kTcp})
      .Call(kFreeze, *call, "", nullptr, [call](const Status&) {});
  stall.WaitUntilHeld();
  return stall;
}

Stall Rig::FreezeClient() {
  Stall stall;
  const auto call = std::make_shared<Controller>();
  channel().Call("not a method", *call, "", nullptr,
                 [call, wait = stall.Waiter()](const Status&) { wait(); });
  stall.WaitUntilHeld();
  return stall;
}

Stall Rig::SlowKernel(Runtime& runtime, Stream& stream) const {
  Stall stall;
  if (emulated()) {
    EXPECT_OK(
        EmulatedDevice::From(GpuOf(runtime).device())->Enqueue(stream.handle(), stall.Waiter()));
  } else {
    EXPECT_OK(stream.Delay(300ms));
  }
  return stall;
}

Gpu& Rig::GpuOf(Runtime& runtime) {
  const IOBuf byte = Must(runtime.Allocate(1, kDevice));
  return static_cast<Gpu&>(*IOBufAccess::Refs(byte).front().block->space);
}

OwnMemory Rig::Own(DeviceMemory memory) {
  const auto owner = std::make_shared<DeviceMemory>(std::move(memory));
  return {owner, owner->data(), owner->size()};
}

OwnMemory Rig::Own(Runtime& runtime, size_t size, Location location) {
  if (location.on_device()) return Own(Must(Must(runtime.OpenDevice())->Allocate(size)));
  const std::shared_ptr<std::byte[]> memory(new std::byte[size]);
  return {memory, memory.get(), size};
}

IOBuf Rig::View(Runtime& runtime, const OwnMemory& memory) {
  return Must(runtime.Borrow(memory.data, memory.size));
}

size_t Rig::BytesInUse(const Runtime& runtime) {
  const RuntimeStats stats = runtime.stats();
  size_t bytes = stats.staging.in_use_bytes;
  for (const auto& [name, pool] : stats.pools) bytes += pool.in_use_bytes;
  return bytes;
}

testing::AssertionResult Rig::Echoes(Controller& call, IOBuf attachment, uint64_t seed) {
  const size_t size = attachment.size();
  call.request_attachment() = std::move(attachment);
  std::string response;
  const Status status = channel().Call(kEcho, call, std::to_string(seed), &response);
  if (!status.ok()) return testing::AssertionFailure() << status;
  if (response != std::to_string(seed)) return testing::AssertionFailure() << "got " << response;
  return Holds(call.response_attachment(), seed, size);
}

testing::AssertionResult Rig::Echoes(size_t size, Location location, uint64_t seed) {
  Controller call;
  return Echoes(call, Fill(Must(client().Allocate(size, location)), seed), seed);
}

testing::AssertionResult Rig::IsBestPath(const Path& path, Location location) const {
  const Path::Route route = !location.on_device() ? Path::Route::kHost
                            : tcp()               ? Path::Route::kStaged
                                                  : Path::Route::kGpuDirect;
  if (path.transport == channel_options.transport && path.route == route &&
      (path.staged_bytes != 0) == (route == Path::Route::kStaged) && path.nic.empty() != rdma()) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << path << ", with " << path.staged_bytes << " bytes staged";
}

testing::AssertionResult Rig::IsBestPathForOwn(const Path& path, Location location,
                                               size_t size) const {
  if (!shm() || location.on_device() || size < 64 * kKiB) return IsBestPath(path, location);
  if (path.staged_bytes == size && path.reason.find("from a pool") != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << path << ", with " << path.staged_bytes << " bytes staged";
}

}  // namespace gdrpc::test
