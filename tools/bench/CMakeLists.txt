find_package(nlohmann_json REQUIRED)

gdrpc_library(gdrpc_echo_meter
  SOURCES echo_meter.cc
  PUBLIC gdrpc_example_support nlohmann_json::nlohmann_json)

add_executable(ceiling
  ceiling/bare_socket.cc ceiling/by_memcpy.cc ceiling/by_socket.cc ceiling/main.cc
  ceiling/memory.cc)
target_link_libraries(ceiling PRIVATE gdrpc_echo_meter gdrpc_weight_tensors)
