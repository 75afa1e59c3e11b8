add_subdirectory(gpu_bench)
