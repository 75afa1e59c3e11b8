#pragma once

#include <optional>

#include <gdrpc/rpc/bulk/environment.h>

namespace gdrpc {

// Gets pool memory without blocking the loop: growth is a chore, and a full pool is tried again.
class Reservation {
 public:
  // `wake` is requested whenever Poll is worth calling again.
  Reservation(const Environment& environment, Deferred& wake)
      : environment_(environment),
        wake_(wake),
        retry_([this] { wake_.Request(*environment_.loop); }) {}

  // The memory or why there is none, or nothing yet. A pool that is still full at `give_up` is a
  // failure. The request may differ from one call to the next.
  std::optional<Result<IOBuf>> Poll(const MemoryRequest& request,
                                    TimePoint give_up = TimePoint::max());

  // Nothing is wanted any more.
  void Abandon();

 private:
  const Environment& environment_;
  Deferred& wake_;
  Timer retry_;
  std::optional<MemoryRequest> asked_;
  std::optional<Result<IOBuf>> answer_;
  Lifeline lifeline_;
};

}  // namespace gdrpc
