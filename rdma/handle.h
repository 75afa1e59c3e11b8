#pragma once

// Owners of verbs objects. Internal.

#include <memory>

struct ibv_comp_channel;
struct ibv_context;
struct ibv_cq;
struct ibv_mr;
struct ibv_pd;
struct ibv_qp;

namespace gdrpc::rdma {

[[gnu::cold]] void LogFailedDestroy(int result);

template <typename T>
struct Destroyer {
  void operator()(T* object) const {
    if (const int result = destroy(object); result != 0) LogFailedDestroy(result);
  }

  int (*destroy)(T*) = nullptr;
};

// Made as `Handle<ibv_pd> pd(verbs.alloc_pd(context), {verbs.dealloc_pd})`.
template <typename T>
using Handle = std::unique_ptr<T, Destroyer<T>>;

}  // namespace gdrpc::rdma
