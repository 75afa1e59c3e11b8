#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include <gdrpc/gdrpc.h>

#include "service.h"

namespace gdrpc::bench {

// A checked echo of 64 bytes, which can be started again once it has ended.
class SmallCall {
 public:
  void Start(const Channel& channel, uint64_t number, Channel::Callback done) {
    sent_.fill(number);
    call_.request_attachment().append(sent_.data(), sizeof(sent_));
    channel.Call(kEchoMethod, call_, "", nullptr, std::move(done));
  }

  // Once the call has ended.
  Status Check() {
    GDRPC_RETURN_IF_ERROR(call_.status());
    const IOBuf reply = std::move(call_.response_attachment());
    Payload found{};
    if (reply.size() == sizeof(found) && reply.copy_to(found.data(), sizeof(found)).ok() &&
        found == sent_) {
      return {};
    }
    return {Code::kBadResponse, "a small call's reply is not what was sent"};
  }

  const Controller& controller() const { return call_; }

 private:
  using Payload = std::array<uint64_t, 8>;

  Payload sent_{};
  Controller call_;
};

}  // namespace gdrpc::bench
