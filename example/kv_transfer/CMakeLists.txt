gdrpc_proto_library(gdrpc_kv_proto kv.proto)

add_executable(kv_transfer decode.cc job.cc main.cc prefill.cc)
target_link_libraries(kv_transfer PRIVATE
  gdrpc_example_peers gdrpc_kv_proto nlohmann_json::nlohmann_json)
