// An echo in gRPC C++: unary calls on one channel, with one thread and one completion queue at each
// end. Payloads are raw byte buffers, so that, like attachments, no serialiser copies them.

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gflags/gflags.h>

#include <gdrpc/example/command_line.h>

#include "echo_meter.h"

DEFINE_string(listen, "", "Serve on this HOST:PORT or unix:PATH, until killed.");
DEFINE_string(server, "", "Be the client of the server at this address.");
DEFINE_bool(grpc_version, false, "Only print the version of gRPC.");

namespace gdrpc::bench {
namespace {

// Answers one call after another. It is its own tag.
class ServerSlot {
 public:
  ServerSlot(grpc::AsyncGenericService& service, grpc::ServerCompletionQueue& queue)
      : service_(service), queue_(queue) {
    Await();
  }

  void Advance(bool ok) {
    if (!ok || step_ == kReplying) {
      Await();
    } else if (step_ == kAwaiting) {
      step_ = kReading;
      stream_->Read(&payload_, this);
    } else {
      step_ = kReplying;
      stream_->WriteAndFinish(payload_, {}, grpc::Status::OK, this);
    }
  }

 private:
  void Await() {
    step_ = kAwaiting;
    payload_.Clear();
    stream_.reset();
    stream_.emplace(&context_.emplace());
    service_.RequestCall(&*context_, &*stream_, &queue_, &queue_, this);
  }

  grpc::AsyncGenericService& service_;
  grpc::ServerCompletionQueue& queue_;
  enum { kAwaiting, kReading, kReplying } step_ = kAwaiting;
  std::optional<grpc::GenericServerContext> context_;
  std::optional<grpc::GenericServerAsyncReaderWriter> stream_;
  grpc::ByteBuffer payload_;
};

Status Serve(const EchoShape& shape) {
  grpc::AsyncGenericService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(FLAGS_listen, grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  builder.RegisterAsyncGenericService(&service);
  const std::unique_ptr<grpc::ServerCompletionQueue> queue = builder.AddCompletionQueue();
  const std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr) return {Code::kSystemError, "cannot listen on " + FLAGS_listen};

  // Spare ones, so that no call waits for a slot to finish its last reply.
  std::vector<std::unique_ptr<ServerSlot>> slots(2 * shape.depth);
  for (auto& slot : slots) slot = std::make_unique<ServerSlot>(service, *queue);
  PrintLine(FLAGS_listen.starts_with("unix:")
                ? "listening on " + FLAGS_listen
                : fmt::format("listening on {}:{}", FLAGS_listen.substr(0, FLAGS_listen.rfind(':')),
                              port));
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) static_cast<ServerSlot*>(tag)->Advance(ok);
  return {};
}

// Makes one call after another, all from the same buffer. It is its own tag.
class ClientSlot {
 public:
  explicit ClientSlot(size_t size) : source_(size, std::byte{0xa5}) {}

  void Start(grpc::GenericStub& stub, grpc::CompletionQueue& queue, uint64_t number) {
    static const std::string kMethod = "/example.EchoService/Echo";
    number_ = number;
    Stamp(source_.data(), source_.size(), number);
    const grpc::Slice slice(source_.data(), source_.size(), grpc::Slice::STATIC_SLICE);
    reply_.Clear();
    call_.reset();
    call_ =
        stub.PrepareUnaryCall(&context_.emplace(), kMethod, grpc::ByteBuffer(&slice, 1), &queue);
    call_->StartCall();
    call_->Finish(&reply_, &status_, this);
  }

  Status Check() {
    if (!status_.ok()) return {Code::kConnectionFailed, status_.error_message()};
    if (reply_.Length() != source_.size() || !reply_.Dump(&slices_).ok())
      return WrongReply(number_);
    const bool right = WordAt(0) == number_ && WordAt(source_.size() - kStampSize) == number_;
    slices_.clear();
    return right ? Status() : WrongReply(number_);
  }

 private:
  uint64_t WordAt(size_t offset) const {
    uint64_t word = 0;
    auto slice = slices_.begin();
    for (size_t i = 0; i < sizeof(word); ++i, ++offset) {
      for (; offset >= slice->size(); ++slice) offset -= slice->size();
      reinterpret_cast<uint8_t*>(&word)[i] = slice->begin()[offset];
    }
    return word;
  }

  std::vector<std::byte> source_;
  uint64_t number_ = 0;
  std::optional<grpc::ClientContext> context_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> call_;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
  std::vector<grpc::Slice> slices_;
};

Status Measure(const EchoShape& shape) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStub stub(
      grpc::CreateCustomChannel(FLAGS_server, grpc::InsecureChannelCredentials(), arguments));
  grpc::CompletionQueue queue;
  std::vector<std::unique_ptr<ClientSlot>> slots(shape.depth);
  for (auto& slot : slots) slot = std::make_unique<ClientSlot>(shape.size);

  const auto meter = std::make_unique<EchoMeter>(shape);
  uint64_t started = 0;
  for (auto& slot : slots) slot->Start(stub, queue, started++);
  Status status;
  for (uint64_t ended = 0; ended < started; ++ended) {
    void* tag = nullptr;
    bool ok = false;
    queue.Next(&tag, &ok);
    auto& slot = *static_cast<ClientSlot*>(tag);
    if (status.ok()) status = slot.Check();
    if (status.ok() && meter->CountReply()) slot.Start(stub, queue, started++);
  }
  if (status.ok()) meter->Print();
  return status;
}

Status Run() {
  if (FLAGS_grpc_version) {
    PrintLine(grpc::Version());
    return {};
  }
  GDRPC_ASSIGN_OR_RETURN(const EchoShape shape, EchoShape::FromFlags());
  if (FLAGS_listen.empty() == FLAGS_server.empty()) {
    return {Code::kInvalidArgument, "give either --listen or --server"};
  }
  return FLAGS_server.empty() ? Serve(shape) : Measure(shape);
}

}  // namespace
}  // namespace gdrpc::bench

int main(int argc, char** argv) {
  return gdrpc::RunProgram(
      argc, argv,
      "Serves or loads an echo in gRPC. Give both ends the same --depth. The client prints a line\n"
      "of JSON, whose GB/s counts one direction.",
      gdrpc::bench::Run);
}
