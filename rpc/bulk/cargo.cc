#include <gdrpc/butil/error.h>
#include <gdrpc/proto/bulk.pb.h>
#include <gdrpc/rpc/bulk/cargo.h>

namespace gdrpc {
namespace {

using WireRuns = google::protobuf::RepeatedPtrField<wire::PartRun>;

// A message whose parts are on the stack, unless there are many.
class StackCargo {
 public:
  wire::Cargo& get() { return *message_; }

 private:
  alignas(8) char memory_[1024];
  google::protobuf::Arena arena_{memory_, sizeof(memory_)};
  wire::Cargo* message_ = google::protobuf::Arena::CreateMessage<wire::Cargo>(&arena_);
};

Status ReadRuns(const WireRuns& runs, PartList& parts) {
  for (const wire::PartRun& run : runs) {
    GDRPC_RETURN_IF_ERROR(parts.Add({run.size(), run.count(), run.device(), run.max_chunk()}));
  }
  return {};
}

void WriteRuns(const PartList& parts, WireRuns& runs) {
  for (const PartRun& run : parts.runs) {
    wire::PartRun& out = *runs.Add();
    out.set_size(run.size);
    out.set_count(run.count);
    out.set_device(run.device);
    out.set_max_chunk(run.max_chunk);
  }
}

Status ReadAnnounce(const wire::Announce& in, std::optional<Announcement>& out) {
  if (in.parts().empty()) return {Code::kInvalidArgument, "a transfer has no parts"};
  out = {in.transfer_id(), {.staging_reason = static_cast<Fallback>(in.staging_reason())}};
  return ReadRuns(in.parts(), out->parts);
}

void WriteAnnounce(const Announcement& in, wire::Announce& out) {
  out.set_transfer_id(in.transfer_id);
  out.set_staging_reason(static_cast<uint32_t>(in.parts.staging_reason));
  WriteRuns(in.parts, *out.mutable_parts());
}

Status Read(std::string_view bytes, Cargo& cargo) {
  StackCargo parsed;
  wire::Cargo& in = parsed.get();
  if (!in.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return {Code::kInvalidArgument, "it does not parse"};
  }
  if (in.has_message()) GDRPC_RETURN_IF_ERROR(ReadAnnounce(in.message(), cargo.message));
  if (in.has_attachment()) GDRPC_RETURN_IF_ERROR(ReadAnnounce(in.attachment(), cargo.attachment));
  const wire::Landing& landing = in.request_landing();
  cargo.request_landing = {landing.device(), landing.staged_bytes(),
                           static_cast<Fallback>(landing.staging_reason())};
  return ReadRuns(in.frame_parts(), cargo.frame_parts);
}

}  // namespace

Result<Cargo> Cargo::Decode(std::string_view bytes, Code failure) {
  Cargo cargo;
  const Status status = Read(bytes, cargo);
  if (status.ok()) return cargo;
  if (status.code() == Code::kTooLarge) return status;
  return Error(failure, "the attachment's description is broken: {}", status.message());
}

std::string Cargo::Encode() const {
  StackCargo built;
  wire::Cargo& out = built.get();
  if (message) WriteAnnounce(*message, *out.mutable_message());
  if (attachment) WriteAnnounce(*attachment, *out.mutable_attachment());
  WriteRuns(frame_parts, *out.mutable_frame_parts());
  if (!request_landing.empty()) {
    wire::Landing& landing = *out.mutable_request_landing();
    landing.set_device(request_landing.device);
    landing.set_staged_bytes(request_landing.staged_bytes);
    landing.set_staging_reason(static_cast<uint32_t>(request_landing.staging_reason));
  }
  return out.SerializeAsString();
}

}  // namespace gdrpc
