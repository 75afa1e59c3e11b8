gdrpc_proto_library(gdrpc_test_proto test.proto)
gdrpc_library(gdrpc_test_pattern SOURCES pattern.cc PUBLIC gdrpc_butil GTest::gtest)

gdrpc_test(transport_test
  SOURCES
    attachment_test.cc backends.cc call_test.cc ending_test.cc nic_fault_test.cc peer_process.cc
    process_test.cc rig.cc stock_peer_test.cc user_memory_test.cc wire_test.cc
  LIBRARIES
    gdrpc gdrpc_gpu_backends gdrpc_proto gdrpc_sim_device gdrpc_test_pattern gdrpc_test_proto)
