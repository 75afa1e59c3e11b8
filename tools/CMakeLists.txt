add_subdirectory(bench)
add_subdirectory(gpu_bench)
