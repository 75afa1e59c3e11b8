// Instantiates the transport suite for every back end. tools/run and the bundle pick them by name.

#include <gdrpc/test/rpc/peer_process.h>
#include <gdrpc/test/rpc/rig.h>

namespace gdrpc::test {

#define GDRPC_INSTANTIATE(name, suite, network, gpu) \
  INSTANTIATE_TEST_SUITE_P(name, suite, testing::Values(Testbed{Network::network, Backend::gpu}))

GDRPC_INSTANTIATE(EmulatedTcp, TransportTest, kTcp, kEmulated);
GDRPC_INSTANTIATE(EmulatedShm, TransportTest, kShm, kEmulated);
GDRPC_INSTANTIATE(EmulatedSim, TransportTest, kSimulatedNic, kEmulated);
GDRPC_INSTANTIATE(Verbs, TransportTest, kVerbs, kEmulated);
GDRPC_INSTANTIATE(FakeCudaDriverSim, TransportTest, kSimulatedNic, kFakeCudaDriver);
GDRPC_INSTANTIATE(CudaTcp, TransportTest, kTcp, kCuda);
GDRPC_INSTANTIATE(CudaShm, TransportTest, kShm, kCuda);
GDRPC_INSTANTIATE(CudaSim, TransportTest, kSimulatedNic, kCuda);

GDRPC_INSTANTIATE(EmulatedSim, SimulatedNicTest, kSimulatedNic, kEmulated);
GDRPC_INSTANTIATE(FakeCudaDriverSim, SimulatedNicTest, kSimulatedNic, kFakeCudaDriver);
GDRPC_INSTANTIATE(CudaSim, SimulatedNicTest, kSimulatedNic, kCuda);

GDRPC_INSTANTIATE(EmulatedTcp, RealNetworkTest, kTcp, kEmulated);
GDRPC_INSTANTIATE(EmulatedShm, RealNetworkTest, kShm, kEmulated);
GDRPC_INSTANTIATE(Verbs, RealNetworkTest, kVerbs, kEmulated);
GDRPC_INSTANTIATE(CudaTcp, RealNetworkTest, kTcp, kCuda);
GDRPC_INSTANTIATE(CudaShm, RealNetworkTest, kShm, kCuda);

GDRPC_INSTANTIATE(EmulatedShm, ShmTest, kShm, kEmulated);
GDRPC_INSTANTIATE(FakeCudaDriverShm, ShmTest, kShm, kFakeCudaDriver);
GDRPC_INSTANTIATE(CudaShm, ShmTest, kShm, kCuda);
GDRPC_INSTANTIATE(EmulatedShm, ShmProcessTest, kShm, kEmulated);
GDRPC_INSTANTIATE(CudaShm, ShmProcessTest, kShm, kCuda);

}  // namespace gdrpc::test

int main(int argc, char** argv) {
  if (const std::optional<int> status = gdrpc::test::RunAsPeer({argv, argv + argc})) return *status;
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
