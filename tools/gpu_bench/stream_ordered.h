#pragma once

#include <cstddef>
#include <functional>

#include <gdrpc/gpu/gpu.h>

namespace gdrpc {

// Hands `use` a function that makes one cuMemAllocAsync and cuMemFreeAsync, which cudaMallocAsync
// and cudaFreeAsync wrap. Does nothing unless the GPU is CUDA's.
using AllocateAndFree = std::function<Status()>;
Status WithStreamOrderedAllocator(Gpu& gpu, size_t size,
                                  const std::function<Status(const AllocateAndFree&)>& use);

}  // namespace gdrpc
