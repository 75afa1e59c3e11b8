#include <unistd.h>

#include <cstdlib>

#include <gdrpc/gpu/gpu_set.h>
#include <gdrpc/test/gpu/backends.h>

namespace gdrpc::test {

GpuOptions OptionsFor(Backend backend) {
  GpuOptions options;
  if (backend == Backend::kEmulated) options.backend = GpuBackend::kEmulated;
  if (backend == Backend::kFakeCudaDriver) options.cuda_library = GDRPC_FAKE_CUDA;
  return options;
}

std::string WhyAbsent(Backend backend) {
  if (backend == Backend::kEmulated) return {};
  if (backend == Backend::kFakeCudaDriver) {
    return access(GDRPC_FAKE_CUDA, R_OK) == 0 ? "" : "the fake CUDA driver is not here";
  }
  // Stays open, since making a context takes most of a second.
  static const auto* gpu = new auto(GpuSet(OptionsFor(backend)).Open(0));
  return std::string(gpu->status().message());
}

void BackendTest::SetUp() {
  const std::string why = WhyAbsent(GetParam());
  if (why.empty()) return;
  const char* required = std::getenv("GDRPC_TEST_REQUIRE_CUDA");
  if (GetParam() == Backend::kCuda && required != nullptr && std::string_view(required) == "1") {
    FAIL() << why;
  }
  GTEST_SKIP() << why;
}

}  // namespace gdrpc::test
