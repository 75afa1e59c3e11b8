#pragma once

// The frames of most small calls: no error, flag or cargo, and the fields in the order in which
// gdrpc writes them. These are the bytes that meta.h gives and takes, with less work.

#include <cstdint>
#include <cstring>
#include <string_view>

#include <gdrpc/butil/block.h>
#include <gdrpc/rpc/wire/frame.h>
#include <gdrpc/rpc/wire/meta.h>
#include <gdrpc/rpc/wire/meta_fields.h>

namespace gdrpc {

// The views point into the frame, or into whatever the writer chose.
struct PlainFrame {
  // These three are a request's.
  std::string_view service;
  std::string_view method;
  int32_t timeout_ms = 0;

  uint64_t correlation_id = 0;
  Bytes message;
  Bytes attachment;

  size_t payload_size() const { return message.size() + attachment.size(); }

  // False if it is some other frame, whether sound or not.
  [[gnu::always_inline]] bool ReadRequest(const Frame& frame) {
    using namespace meta_fields;  // NOLINT(google-build-using-namespace)
    if (frame.kind != FrameKind::kCall) return false;
    Reader in = MetaOf(frame);
    std::string_view nested;
    if (!in.Take(kRequest) || !in.Read(nested)) return false;
    Reader names(nested);
    return names.Take(kService) && names.Read(service) && names.Take(kMethod) &&
           names.Read(method) && (!names.Take(kTimeoutMs) || names.Read(timeout_ms)) &&
           names.done() && ReadRest(frame, in);
  }
  [[gnu::always_inline]] bool ReadReply(const Frame& frame) {
    if (frame.kind != FrameKind::kCall) return false;
    meta_fields::Reader in = MetaOf(frame);
    return in.Take(meta_fields::kResponse) && in.Take(0) && ReadRest(frame, in);
  }

  // Each appends a copy of the whole frame.
  [[gnu::always_inline]] void WriteRequest(IOBuf& out) const {
    using namespace meta_fields;  // NOLINT(google-build-using-namespace)
    std::byte* const frame = IOBufAccess::Extend(out, Room(), kBatchBlockSize);
    Writer meta(frame + kFrameHeaderSize);
    std::byte* const nested = meta.BeginNested(kRequest);
    meta.ShortString(kService, service);
    meta.ShortString(kMethod, method);
    meta.Number(kTimeoutMs, timeout_ms);
    meta.EndNested(nested);
    WriteRest(frame, meta, out);
  }
  [[gnu::always_inline]] void WriteReply(IOBuf& out) const {
    std::byte* const frame = IOBufAccess::Extend(out, Room(), kBatchBlockSize);
    meta_fields::Writer meta(frame + kFrameHeaderSize);
    meta.String(meta_fields::kResponse, {});
    WriteRest(frame, meta, out);
  }

 private:
  static meta_fields::Reader MetaOf(const Frame& frame) {
    return meta_fields::Reader({reinterpret_cast<const char*>(frame.body.data()), frame.word});
  }

  [[gnu::always_inline]] bool ReadRest(const Frame& frame, meta_fields::Reader& in) {
    size_t attachment_size = 0;
    if (!in.Take(meta_fields::kCorrelationId) || !in.Read(correlation_id)) return false;
    if (in.Take(meta_fields::kAttachmentSize) && !in.Read(attachment_size)) return false;
    const Bytes payload = frame.body.subspan(frame.word);
    if (!in.done() || attachment_size > payload.size()) return false;
    message = payload.first(payload.size() - attachment_size);
    attachment = payload.last(attachment_size);
    return true;
  }

  size_t Room() const {
    return kFrameHeaderSize + meta_fields::kMetaWithoutStrings + service.size() + method.size() +
           payload_size();
  }

  [[gnu::always_inline]] void WriteRest(std::byte* frame, meta_fields::Writer& meta,
                                        IOBuf& out) const {
    meta.Number(meta_fields::kCorrelationId, static_cast<int64_t>(correlation_id));
    meta.Number(meta_fields::kAttachmentSize, static_cast<int64_t>(attachment.size()));
    std::byte* const payload = meta.position();
    const size_t meta_size = payload - frame - kFrameHeaderSize;
    StoreFrameHeader(frame, FrameKind::kCall, meta_size + payload_size(),
                     static_cast<uint32_t>(meta_size));
    IOBufAccess::Retract(out, Room() - payload_size() - (payload - frame));
    if (!message.empty()) std::memcpy(payload, message.data(), message.size());
    if (attachment.empty()) return;
    std::memcpy(payload + message.size(), attachment.data(), attachment.size());
  }
};

}  // namespace gdrpc
