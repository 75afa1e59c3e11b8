#include <algorithm>
#include <memory>

#include "bare_socket.h"
#include "ceilings.h"

namespace gdrpc::bench {
namespace {

// The messages in flight lie end to end, so that one system call moves many small ones. Positions
// count the stream's bytes.
struct Ring {
  static Result<Ring> Allocate(const EchoShape& shape) {
    GDRPC_ASSIGN_OR_RETURN(Buffer memory, WrittenBuffer(shape.depth * shape.size));
    return Ring{std::move(memory), shape.depth * shape.size};
  }

  std::byte* at(size_t position) const { return &memory[position % size]; }
  // How much from `position` up to `end` is contiguous.
  size_t run(size_t position, size_t end) const {
    return std::min(end - position, size - position % size);
  }

  Buffer memory;
  size_t size;
};

uint64_t Fingerprint(const EchoShape& shape) { return shape.size << 16 | shape.depth; }
uint64_t Fingerprint(const JobShape& shape) { return ~(shape.total_size() + shape.page_size); }

// The sender's word before each round, and the receiver's after it.
enum Word : char { kRound, kCheck, kRight, kWrong };

Status Say(BareSocket& socket, Word word) { return socket.SendAll({{{&word, sizeof(word)}}}); }

Result<Word> Hear(BareSocket& socket) {
  Word word = kWrong;
  GDRPC_RETURN_IF_ERROR(socket.ReceiveAll({{{&word, sizeof(word)}}}));
  return word;
}

}  // namespace

Status EchoBySocket(BareSocket& socket, const EchoShape& shape) {
  GDRPC_ASSIGN_OR_RETURN(const Ring requests, Ring::Allocate(shape));
  GDRPC_ASSIGN_OR_RETURN(const Ring replies, Ring::Allocate(shape));
  GDRPC_RETURN_IF_ERROR(socket.Agree(Fingerprint(shape)));
  const size_t size = shape.size;
  const auto meter = std::make_unique<EchoMeter>(shape);
  Patience patience(256);
  size_t started = 0;  // These two count calls,
  size_t ended = 0;
  size_t sent = 0;  // and these bytes.
  size_t received = 0;
  for (bool more = true; more || ended < started;) {
    for (; more && started < ended + shape.depth; ++started) {
      Stamp(requests.at(started * size), size, started);
    }
    GDRPC_ASSIGN_OR_RETURN(const size_t out,
                           socket.Send(requests.at(sent), requests.run(sent, started * size)));
    sent += out;
    GDRPC_ASSIGN_OR_RETURN(
        const size_t in,
        socket.Receive(replies.at(received), replies.run(received, sent / size * size)));
    received += in;
    for (; (ended + 1) * size <= received; ++ended) {
      if (!HasStamps(replies.at(ended * size), size, ended)) return WrongReply(ended);
      more = meter->CountReply();
    }
    patience.Polled(in + out > 0);
  }
  meter->Print();
  return {};
}

Status ServeEcho(BareSocket& socket, const EchoShape& shape) {
  GDRPC_ASSIGN_OR_RETURN(const Ring ring, Ring::Allocate(shape));
  GDRPC_RETURN_IF_ERROR(socket.Agree(Fingerprint(shape)));
  Patience patience(256);
  for (size_t received = 0, sent = 0;;) {
    const Result<size_t> in =
        socket.Receive(ring.at(received), ring.run(received, sent + ring.size));
    if (!in.ok()) return sent == received ? Status() : in.status();
    received += *in;
    GDRPC_ASSIGN_OR_RETURN(
        const size_t out,
        socket.Send(ring.at(sent), ring.run(sent, received / shape.size * shape.size)));
    sent += out;
    patience.Polled(*in + out > 0);
  }
}

Status JobBySocket(BareSocket& socket, const JobShape& shape, Clock::duration duration) {
  GDRPC_ASSIGN_OR_RETURN(JobMemory source, JobMemory::Allocate(shape, 1));
  source.Fill();
  GDRPC_RETURN_IF_ERROR(socket.Agree(Fingerprint(shape)));
  const auto round = [&]() -> Status {
    GDRPC_RETURN_IF_ERROR(Say(socket, kRound));
    GDRPC_RETURN_IF_ERROR(socket.SendAll(source.pieces()));
    return Hear(socket).status();
  };
  const auto check = [&]() -> Status {
    GDRPC_RETURN_IF_ERROR(Say(socket, kCheck));
    GDRPC_ASSIGN_OR_RETURN(const Word verdict, Hear(socket));
    return verdict == kRight ? Status() : Status(Code::kBadResponse, "wrong bytes arrived");
  };
  return MeasureJob(shape, duration, round, check);
}

Status ServeJob(BareSocket& socket, const JobShape& shape) {
  GDRPC_ASSIGN_OR_RETURN(const JobMemory destination, JobMemory::Allocate(shape, 2));
  GDRPC_RETURN_IF_ERROR(socket.Agree(Fingerprint(shape)));
  while (true) {
    GDRPC_ASSIGN_OR_RETURN(const Word word, Hear(socket));
    if (word != kRound) break;
    GDRPC_RETURN_IF_ERROR(socket.ReceiveAll(destination.pieces()));
    GDRPC_RETURN_IF_ERROR(Say(socket, kRound));
  }
  Status verdict = destination.Check();
  GDRPC_RETURN_IF_ERROR(Say(socket, verdict.ok() ? kRight : kWrong));
  return verdict;
}

}  // namespace gdrpc::bench
