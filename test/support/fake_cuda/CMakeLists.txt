add_library(gdrpc_fake_cuda MODULE driver.cc memory.cc streams.cc)
target_include_directories(gdrpc_fake_cuda SYSTEM PRIVATE ${GDRPC_CUDA_INCLUDE_DIR})
target_link_libraries(gdrpc_fake_cuda PRIVATE gdrpc_gpu)
target_link_options(gdrpc_fake_cuda PRIVATE LINKER:--exclude-libs,ALL)
