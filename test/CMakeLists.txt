find_package(GTest REQUIRED)
include(GoogleTest)

add_subdirectory(support)
add_subdirectory(butil)
add_subdirectory(gpu)
add_subdirectory(rdma)
add_subdirectory(rpc)
add_subdirectory(example)
