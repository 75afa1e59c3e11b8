#pragma once

#include <algorithm>
#include <cstring>
#include <future>
#include <memory>
#include <numeric>
#include <random>
#include <string>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/units.h>
#include <gdrpc/gpu/gpu_set.h>
#include <gdrpc/test/gpu/backends.h>
#include <gdrpc/test/support/expect.h>

namespace gdrpc::test {

inline std::string RandomBytes(size_t size, uint64_t seed) {
  std::string bytes(size + 8, '\0');
  char* data = bytes.data();
  for (size_t i = 0; i < size; i += 8) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    const uint64_t word = seed ^ seed >> 32;
    std::memcpy(data + i, &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

// Compares without printing megabytes.
inline testing::AssertionResult Holds(const IOBuf& buffer, const std::string& wanted) {
  const std::string got = Must(buffer.to_string());
  if (got == wanted) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the first wrong byte of " << got.size() << " is at "
         << std::mismatch(got.begin(), got.end(), wanted.begin(), wanted.end()).first - got.begin();
}

inline IOBuf Filled(Pool& pool, const std::string& bytes) {
  IOBuf buffer = Must(pool.Allocate(bytes.size()));
  EXPECT_OK(buffer.copy_from(bytes.data(), bytes.size()));
  return buffer;
}

// A callback whose result a test can wait for.
class Outcome {
 public:
  MemorySpace::Done Callback() const {
    return [promise = promise_](Status status) { promise->set_value(std::move(status)); };
  }
  bool ready() const {
    return future_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  Status Wait() const { return future_.get(); }

 private:
  std::shared_ptr<std::promise<Status>> promise_ = std::make_shared<std::promise<Status>>();
  std::shared_future<Status> future_ = promise_->get_future();
};

class DeviceTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (!IsSkipped() && !HasFailure()) Reopen(OptionsFor(GetParam()));
  }

  void Reopen(const GpuOptions& options) {
    gpus_ = std::make_unique<GpuSet>(options);
    gpu_ = Must(gpus_->Open(0));
  }

  std::unique_ptr<GpuSet> gpus_;
  std::shared_ptr<Gpu> gpu_;
};

}  // namespace gdrpc::test
