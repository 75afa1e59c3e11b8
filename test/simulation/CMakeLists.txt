# The simulation is hot, unlike a test body, and is compiled as one unit to keep CI short.
gdrpc_library(gdrpc_simulation
  SOURCES call.cc fake_rdma.cc fake_tcp.cc fake_transport.cc host.cc loan.cc memory.cc schedule.cc
          world.cc
  PUBLIC gdrpc)
target_compile_options(gdrpc_simulation PRIVATE -O2)
set_target_properties(gdrpc_simulation PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

gdrpc_test(simulation_test SOURCES simulation_test.cc LIBRARIES gdrpc_simulation)
