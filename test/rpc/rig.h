#pragma once

// The transport suite's fixture: a client and a server, each with its own runtime, on one of the
// back ends. The test itself plays the server for the methods that hand their calls over.

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include <gdrpc/gdrpc.h>
#include <gdrpc/test/gpu/backends.h>
#include <gdrpc/test/rpc/pattern.h>
#include <gdrpc/test/support/expect.h>
#include <gdrpc/test/support/sim_nic/sim_device.h>

namespace gdrpc::test {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

// Both return the message and the attachment.
inline constexpr char kEcho[] = "test.Rig/Echo";
inline constexpr char kEchoOnLoop[] = "test.Rig/EchoOnLoop";
// Gives its call to `calls`.
inline constexpr char kHold[] = "test.Rig/Hold";
// Gives its placement to `placements`, and then its call to `calls`.
inline constexpr char kPlace[] = "test.Rig/Place";

inline constexpr Location kHost = Location::Host();
inline constexpr Location kPinned = Location::Pinned();
inline constexpr Location kDevice = Location::Device();

// Passes things between threads.
template <typename T>
class Inbox {
 public:
  void Put(T item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    arrived_.notify_all();
  }

  // The limit only keeps a broken test from hanging.
  T Take() {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, 200s, [&] { return !items_.empty(); })) {
      throw std::runtime_error("nothing came");
    }
    T item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  size_t size() const {
    const std::lock_guard lock(mutex_);
    return items_.size();
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<T> items_;
};

// A call made with a callback. Set the controller up, then Start.
class AsyncCall : public Controller {
 public:
  void Start(const Channel& channel, std::string_view method, std::string_view request = "");
  // Waits for the end, and fails the test if it comes twice.
  Status Wait();
  bool ended() const { return state_->ends > 0; }
  const std::string& response() const { return state_->response; }

 private:
  struct State {
    std::atomic<int> ends{0};
    Inbox<Status> outcome;
    std::string response;
  };
  std::shared_ptr<State> state_;
};

// Holds up a thread or a loop until it is opened or destroyed.
class Stall {
 public:
  Stall() = default;
  Stall(Stall&&) = default;
  ~Stall() { Open(); }

  // For whoever is to be held up.
  std::function<void()> Waiter() const;
  void WaitUntilHeld() const { state_->held.Take(); }
  void Open();

 private:
  struct State {
    Inbox<bool> held;
    Inbox<bool> opened;
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// Memory that belongs to the test, as a model's belongs to PyTorch.
struct OwnMemory {
  std::shared_ptr<void> owner;
  std::byte* data;
  size_t size;

  MemoryRange range() const { return {data, size}; }
};

enum class Network { kTcp, kShm, kSimulatedNic, kVerbs };

constexpr TransportKind TransportOf(Network network) {
  return network == Network::kTcp   ? TransportKind::kTcp
         : network == Network::kShm ? TransportKind::kShm
                                    : TransportKind::kRdma;
}

struct Testbed {
  Network network;
  Backend gpu;
};

class Rig : public testing::TestWithParam<Testbed> {
 protected:
  void SetUp() override;
  // Checks that all memory came back and that the simulated NIC saw no misuse.
  void TearDown() override;

  // A test changes these before Start.
  RuntimeOptions client_options;
  RuntimeOptions server_options;
  ChannelOptions channel_options;
  ServerOptions serving_options;
  std::vector<sim::Nic> nics;  // The client's, then the server's.
  std::function<void(Server&)> add_methods;

  // Sets the size of a chunk between two GPUs, which on shm is at least 1 MiB, and how many fit
  // the window.
  void SetDeviceChunks(size_t size, size_t in_window);

  void Start();
  // Replaces the server, but not its runtime, on the same address.
  void RestartServer();
  void DestroyClientRuntime();

  bool tcp() const { return GetParam().network == Network::kTcp; }
  bool shm() const { return GetParam().network == Network::kShm; }
  bool rdma() const { return !tcp() && !shm(); }
  bool simulated() const { return GetParam().network == Network::kSimulatedNic; }
  // Soft-RoCE moves a few MiB a second, so its tests do less.
  bool slow() const { return GetParam().network == Network::kVerbs; }
  // Its driver takes milliseconds to grow a pool or map memory.
  bool real_gpu() const { return GetParam().gpu == Backend::kCuda; }
  bool emulated() const { return GetParam().gpu == Backend::kEmulated; }

  Runtime& client() { return *client_; }
  Runtime& server_runtime() { return *server_runtime_; }
  Server& server() { return *server_; }
  Channel& channel() { return *channel_; }
  sim::Fabric& fabric() { return *fabric_; }
  Channel Connect() { return client().Connect(server().address(), channel_options); }

  Inbox<ServerCall> calls;
  Inbox<Placement> placements;

  // Each returns once that side's event loop is held up, like a stopped process's.
  Stall FreezeServer();
  Stall FreezeClient();

  // Queues a slow kernel. On the emulated device it runs until the result is opened.
  Stall SlowKernel(Runtime& runtime, Stream& stream) const;

  static Gpu& GpuOf(Runtime& runtime);
  static Stream NewStream(Runtime& runtime) {
    return Must(Must(runtime.OpenDevice())->CreateStream());
  }
  static OwnMemory Own(DeviceMemory memory);
  static OwnMemory Own(Runtime& runtime, size_t size, Location location);
  // The whole of it, borrowed.
  static IOBuf View(Runtime& runtime, const OwnMemory& memory);
  static size_t BytesInUse(const Runtime& runtime);

  // Echoes `attachment`, which holds the pattern of `seed`, and checks what comes back.
  testing::AssertionResult Echoes(Controller& call, IOBuf attachment, uint64_t seed);
  testing::AssertionResult Echoes(size_t size, Location location, uint64_t seed = 1);
  // What a path must be for registered memory.
  testing::AssertionResult IsBestPath(const Path& path, Location location) const;
  // The same for `size` bytes of the test's own, which shm stages if they are on the heap.
  testing::AssertionResult IsBestPathForOwn(const Path& path, Location location, size_t size) const;

 private:
  void StartServer(std::string_view address);

  Inbox<std::function<void()>> freezes_;
  std::unique_ptr<sim::Fabric> fabric_;
  std::vector<std::unique_ptr<sim::DeviceAttachment>> attachments_;
  std::unique_ptr<Runtime> client_;
  std::unique_ptr<Runtime> server_runtime_;
  std::unique_ptr<Server> server_;
  std::optional<Channel> channel_;
};

// The tests for every back end, those that need the simulated NIC's faults, and those that cannot
// run over it, as when they need a second process.
class TransportTest : public Rig {};
class SimulatedNicTest : public Rig {};
class RealNetworkTest : public Rig {};
// Those that are particular to shared memory, within one process and between two.
class ShmTest : public Rig {};
class ShmProcessTest : public Rig {};

void SelectGpu(Backend gpu, RuntimeOptions& options);

}  // namespace gdrpc::test
