#pragma once

// Lets one test run on every GPU backend. Link gdrpc_gpu_backends. Gpu::counters() tells how many
// dma-buf exports and flushes were made.

#include <cstddef>
#include <memory>
#include <string>

#include <gtest/gtest.h>

#include <gdrpc/gpu/gpu.h>

namespace gdrpc::test {

enum class Backend { kEmulated, kFakeCudaDriver, kCuda };

GpuOptions OptionsFor(Backend backend);
// Why the backend cannot run here. Empty if it can.
std::string WhyAbsent(Backend backend);

// Skips where the backend is absent, but fails for CUDA if GDRPC_TEST_REQUIRE_CUDA=1.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
};

// One range made of `count` VMM mappings. `mapping_size` is a multiple of 2 MiB.
Result<DeviceMemory> AllocateMappings(Gpu& gpu, size_t count, size_t mapping_size);
// Memory that a NIC cannot register.
Result<DeviceMemory> AllocateManaged(Gpu& gpu, size_t size);
// Captures a CUDA graph on the stream, in global mode, until the result is dropped on the same
// thread. If the capture was spoilt, the test then fails. kUnsupported for the emulated device.
Result<std::shared_ptr<void>> CaptureGraph(Gpu& gpu, StreamHandle stream);

}  // namespace gdrpc::test

#define GDRPC_INSTANTIATE_FOR_BACKENDS(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(Emulated, suite, testing::Values(::gdrpc::test::Backend::kEmulated)); \
  INSTANTIATE_TEST_SUITE_P(FakeCudaDriver, suite,                                                \
                           testing::Values(::gdrpc::test::Backend::kFakeCudaDriver));            \
  INSTANTIATE_TEST_SUITE_P(Cuda, suite, testing::Values(::gdrpc::test::Backend::kCuda))
