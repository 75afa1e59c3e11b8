# Unlike a test body, the simulation is hot.
gdrpc_library(gdrpc_simulation
  SOURCES call.cc fake_rdma.cc fake_tcp.cc fake_transport.cc host.cc loan.cc memory.cc schedule.cc
          world.cc
  PUBLIC gdrpc)
target_compile_options(gdrpc_simulation PRIVATE -O2)

gdrpc_test(simulation_test SOURCES simulation_test.cc LIBRARIES gdrpc_simulation)
