#pragma once

#include <memory>
#include <optional>

#include <gdrpc/rpc/bulk/environment.h>

namespace gdrpc {

// Gets a source or destination ready: registered with the NIC, and past its point in the user's
// stream. It holds no reference to the user's memory, so a call may end while it is at work.
class Preparation {
 public:
  // `wake` is requested whenever Poll is worth calling again. `fence` may be null.
  Preparation(const Environment& environment, Deferred& wake, std::shared_ptr<Fence> fence)
      : environment_(environment), wake_(wake), fence_(std::move(fence)) {}

  // Nothing until it is ready. A failed registration is no failure here: that memory is staged.
  // Every call gives the same `buffer` and `registrar`, which may be null.
  std::optional<Status> Poll(const IOBuf& buffer, const std::shared_ptr<Registrar>& registrar);

 private:
  void Register(const IOBuf& buffer, const std::shared_ptr<Registrar>& registrar);

  const Environment& environment_;
  Deferred& wake_;
  const std::shared_ptr<Fence> fence_;
  bool started_ = false;
  bool registering_ = false;
  Lifeline lifeline_;
};

// Fails if a part of `buffer` comes from a Registration that has been dropped.
Status CheckStillRegistered(const IOBuf& buffer);

}  // namespace gdrpc
