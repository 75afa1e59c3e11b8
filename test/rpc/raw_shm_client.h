#pragma once

// Plays a client on shared memory by hand, so that a test can break its rules.

#include <string>

#include <gdrpc/proto/link.pb.h>
#include <gdrpc/rpc/transport/shm/line.h>
#include <gdrpc/rpc/transport/shm/local_socket.h>
#include <gdrpc/rpc/transport/shm/ring.h>
#include <gdrpc/test/rpc/raw_socket.h>

namespace gdrpc::test {

class RawShmClient {
 public:
  // Goes as far as connecting to the Unix socket.
  explicit RawShmClient(const std::string& address) : tcp_(address) {
    wire::OpenRequest open;
    open.set_min_version(1);
    open.set_max_version(1);
    open.set_nonce(1);
    open.mutable_client()->set_max_chunk_size(1 << 20);
    open.mutable_client()->set_max_message_size(1 << 20);
    open.mutable_client()->set_max_attachment_size(1 << 20);
    open.add_bulk_methods(wire::BULK_METHOD_CHUNKS);
    open.set_shm_machine(shm::MachineId());
    wire::OpenResponse offer;
    offer.ParseFromString(CallLink("Open", open).rest);
    socket_ = Must(shm::ConnectLocal(offer.shm_listener(), ""));
  }

  // Sends `file` as the rings, and returns the server's objection.
  std::string Try(int file, const std::string& secret = "secret") {
    SendPacket("secret", file);
    wire::TryShmRequest request;
    request.set_secret(secret);
    return CallLink("TryShm", request).meta.response().error_text();
  }

  // The rest of a sound handshake.
  void Link() {
    const UniqueFd file = Must(shm::CreateSegmentFile());
    segment_ = Must(shm::MapSegment(file.get()));
    if (const std::string error = Try(file.get()); !error.empty()) throw std::runtime_error(error);
    writer_.emplace(segment_->to_server);
    reader_.emplace(segment_->to_client);
    Write(shm::Stream::kMessages, RawFrame(FrameKind::kControl, 0, 3));
    ReadFrame(shm::Stream::kMessages);
    Write(shm::Stream::kMessages, RawFrame(FrameKind::kControl, 0, 4));
  }

  shm::Halves& halves() { return *segment_; }
  void SendPacket(std::string_view bytes, int fd = -1) {
    (void)shm::SendPacket(socket_.get(), bytes, fd);
  }

  // Gives up if the server closes.
  void Write(shm::Stream stream, std::string_view bytes) {
    IOBuf rest(bytes);
    (void)Eventually([&] {
      while (!rest.empty() && writer_->Write(stream, rest)) SendPacket("!");
      return rest.empty() || closed();
    });
  }
  void Notify(shm::Notice notice, std::string_view body) {
    Write(shm::Stream::kBulk,
          RawFrame(FrameKind::kControl, body.size(), static_cast<uint32_t>(notice), body));
  }

  // The stream's next whole frame. Empty if the server closes.
  std::string ReadFrame(shm::Stream stream) {
    std::string& bytes = received_[static_cast<size_t>(stream)];
    const auto size = [&] {
      const auto* header = reinterpret_cast<const std::byte*>(bytes.data());
      return kFrameHeaderSize + (bytes.size() < kFrameHeaderSize ? 0 : Load32(header + 4));
    };
    (void)Eventually([&] {
      for (std::byte buffer[shm::kMaxRecordSize]; reader_->Ready(); reader_->Consume(0)) {
        const Bytes record = reader_->CopyTo(buffer);
        received_[static_cast<size_t>(reader_->stream())].append(
            reinterpret_cast<const char*>(record.data()), record.size());
      }
      return bytes.size() >= size() || closed();
    });
    std::string frame = bytes.size() >= size() ? bytes.substr(0, size()) : "";
    bytes.erase(0, frame.size());
    return frame;
  }

  bool closed() const { return (Events() & POLLRDHUP) != 0; }
  bool has_packet() const { return (Events() & POLLIN) != 0; }

 private:
  RawCall CallLink(const std::string& method, const google::protobuf::MessageLite& request) {
    RawCall call = RawCall::Request("gdrpc.Link", method, 1);
    call.rest = request.SerializeAsString();
    tcp_.Write(call.Encode());
    return tcp_.ReadCall();
  }

  int Events() const {
    pollfd state{socket_.get(), POLLIN | POLLRDHUP};
    poll(&state, 1, 0);
    return state.revents;
  }

  RawSocket tcp_;
  UniqueFd socket_;
  shm::Segment segment_;
  std::optional<shm::RingWriter> writer_;
  std::optional<shm::RingReader> reader_;
  std::string received_[2];
};

}  // namespace gdrpc::test
