#include <algorithm>

#include <gdrpc/rpc/wire/control.h>
#include <gdrpc/test/simulation/fake_transport.h>

namespace gdrpc::simulation {

FakeTransport::FakeTransport(Host& host, Wire& wire, int side, Traits traits)
    : Transport(std::move(traits), kMaxLinkedFrameBody),
      host_(host),
      world_(host.world),
      wire_(wire),
      side_(side),
      capacity_(std::max<size_t>(wire.chunk_size, 64) * world_.random.Pick({1, 3, 1000, 1000})) {
  wire.ends[side] = this;
}

void FakeTransport::Close() {
  if (std::exchange(closed_, true)) return;
  world_.Trace("{}: the transport closes", host_.name);
  outbox_ = {};
  HangUp();
  const TimePoint drained =
      traits_.kind == TransportKind::kRdma ? world_.After(Step::kDrain) : world_.now();
  world_.OnLoop(host_.process, drained, IfAlive(*this, [](FakeTransport& end) {
                  end.world_.Trace("{}: the transport has drained", end.host_.name);
                  end.drained_ = true;
                  end.listener_->OnDrained();
                }));
}

void FakeTransport::HangUp() {
  if (peer() == nullptr) return;
  // An RDMA connection's end shows on its socket, which may overtake both lanes.
  const TimePoint when = traits_.kind == TransportKind::kRdma
                             ? world_.After(Step::kMessage)
                             : world_.InOrder(Step::kMessage, last_packet_);
  OnLoopOf(*peer(), when, [](FakeTransport& end) {
    end.Fail({Code::kConnectionFailed, "the peer closed the connection"});
  });
}

size_t FakeTransport::StreamRoom() {
  const size_t room = capacity_ - std::min(capacity_, unread_ + unsent_.size());
  blocked_ |= room == 0;
  return room;
}

std::span<std::byte> FakeTransport::Extend(size_t size) {
  unsent_.resize(unsent_.size() + size);
  return std::span(unsent_).last(size);
}

size_t FakeTransport::WriteFrames(size_t most) {
  IOBuf& ready = outbox_.Ready();
  const size_t size = std::min(most, ready.size());
  world_.Check(!ready.has_device_memory() && ready.copy_to(Extend(size).data(), size).ok(),
               "a frame is not in host memory");
  ready.pop_front(size);
  return size;
}

void FakeTransport::Transmit() {
  unread_ += unsent_.size();
  for (Bytes rest = unsent_; !rest.empty() && peer() != nullptr;) {
    const size_t size =
        world_.random.OneIn(4) ? world_.random.Between(1, rest.size()) : rest.size();
    OnLoopOf(*peer(), world_.InOrder(Step::kMessage, last_packet_),
             [packet = std::vector(rest.data(), rest.data() + size)](FakeTransport& end) {
               end.OnPacket(packet);
             });
    rest = rest.subspan(size);
  }
  unsent_.clear();
}

void FakeTransport::OnPacket(const std::vector<std::byte>& packet) {
  if (wire_.cut) return;
  if (FakeTransport* sender = peer()) {
    sender->unread_ -= packet.size();
    if (std::exchange(sender->blocked_, false)) {
      OnLoopOf(*sender, world_.After(Step::kTurn), [](FakeTransport& end) { end.Flush(); });
    }
  }
  world_.Trace("{}: reads {} bytes", host_.name, packet.size());
  OnBytes(packet);
}

void FakeTransport::CheckPost(const IOBuf& chunk, size_t outstanding) {
  if (wire_.on_posted) wire_.on_posted();
  world_.Check(!closed_, "a chunk was posted to a closed transport");
  world_.Check(outstanding < wire_.depth, "more than {} chunks were posted", wire_.depth);
  world_.Check(chunk.size() <= wire_.chunk_size, "a chunk has {} bytes, above the agreed {}",
               chunk.size(), wire_.chunk_size);
}

void FakeTransport::NoteChunk(uint32_t tag, size_t length) {
  const bool aborted = (tag & kTagAborted) != 0;
  ++(aborted ? world_.count.aborted_chunks : world_.count.chunks);
  world_.Trace("{}: chunk {} has come with {} bytes{}", host_.name, tag & kTagSequence, length,
               aborted ? ", aborted" : "");
}

}  // namespace gdrpc::simulation
