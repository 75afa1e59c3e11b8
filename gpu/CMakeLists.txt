gdrpc_library(gdrpc_gpu
  SOURCES
    block_cache.cc copy_plan.cc device.cc emulated_device.cc emulated_memory.cc emulated_stream.cc
    gpu.cc gpu_set.cc host_memory.cc offset_allocator.cc pool.cc region_heap.cc stream_pool.cc
    stream_watcher.cc work_queue.cc cuda_absent.cc
  PUBLIC gdrpc_butil)
