# What the programs with two sides share: the user's own memory, and a peer process.
gdrpc_library(gdrpc_example_peers
  SOURCES ../own_memory.cc ../peer_process.cc
  PUBLIC gdrpc_example_support)

gdrpc_proto_library(gdrpc_kv_proto kv.proto)

add_executable(kv_transfer decode.cc job.cc main.cc prefill.cc)
target_link_libraries(kv_transfer PRIVATE
  gdrpc_example_peers gdrpc_kv_proto nlohmann_json::nlohmann_json)
