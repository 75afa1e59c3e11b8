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
#include <gdrpc/rpc/wire/short_text.h>

namespace gdrpc {

// Empty unless it is a call.
inline std::string_view MetaOf(const Frame& frame) {
  return {reinterpret_cast<const char*>(frame.body.data()),
          frame.kind == FrameKind::kCall ? frame.word : 0};
}

// A request's names and timeout, with which its meta starts. One call after another has the same
// bytes there, so a server compares them instead of reading them.
struct RequestHead {
  // The views point into the frame.
  std::string_view encoded;
  std::string_view service;
  std::string_view method;
  int32_t timeout_ms = 0;

  // False if the frame does not start like a plain request.
  bool Read(const Frame& frame) {
    using namespace meta_fields;  // NOLINT(google-build-using-namespace)
    const std::string_view meta = MetaOf(frame);
    Reader in(meta);
    std::string_view nested;
    if (!in.Take(kRequest) || !in.Read(nested)) return false;
    encoded = meta.substr(0, nested.data() + nested.size() - meta.data());
    Reader names(nested);
    return names.Take(kService) && names.Read(service) && names.Take(kMethod) &&
           names.Read(method) && (!names.Take(kTimeoutMs) || names.Read(timeout_ms)) &&
           names.done();
  }

  // Whether the frame is a call whose meta starts with `encoded`.
  [[gnu::always_inline]] static bool Starts(std::string_view encoded, const Frame& frame) {
    const std::string_view meta = MetaOf(frame);
    return meta.size() >= encoded.size() && SameShortText(encoded, {meta.data(), encoded.size()});
  }
};

// The views point into the frame, or into whatever the writer chose.
struct PlainFrame {
  uint64_t correlation_id = 0;
  Bytes message;
  Bytes attachment;

  size_t payload_size() const { return message.size() + attachment.size(); }

  // False if it is some other frame, whether sound or not. A request's head has been matched.
  [[gnu::always_inline]] bool ReadRequest(const Frame& frame, size_t head_size) {
    std::string_view meta = MetaOf(frame);
    meta.remove_prefix(head_size);
    meta_fields::Reader in(meta);
    return ReadRest(frame, in);
  }
  [[gnu::always_inline]] bool ReadReply(const Frame& frame) {
    meta_fields::Reader in(MetaOf(frame));
    return in.Take(meta_fields::kResponse) && in.Take(0) && ReadRest(frame, in);
  }

  // Each appends a copy of the whole frame.
  [[gnu::always_inline]] void WriteRequest(std::string_view service, std::string_view method,
                                           int32_t timeout_ms, IOBuf& out) const {
    using namespace meta_fields;  // NOLINT(google-build-using-namespace)
    const size_t room = kRoomForHeaders + service.size() + method.size();
    std::byte* const frame = IOBufAccess::Extend(out, room + payload_size(), kBatchBlockSize);
    Writer meta(frame + kFrameHeaderSize);
    std::byte* const nested = meta.BeginNested(kRequest);
    meta.ShortString(kService, service);
    meta.ShortString(kMethod, method);
    meta.Number(kTimeoutMs, timeout_ms);
    meta.EndNested(nested);
    WriteRest(frame, room, meta, out);
  }
  [[gnu::always_inline]] void WriteReply(IOBuf& out) const {
    std::byte* const frame =
        IOBufAccess::Extend(out, kRoomForHeaders + payload_size(), kBatchBlockSize);
    meta_fields::Writer meta(frame + kFrameHeaderSize);
    meta.String(meta_fields::kResponse, {});
    WriteRest(frame, kRoomForHeaders, meta, out);
  }

 private:
  static constexpr size_t kRoomForHeaders = kFrameHeaderSize + meta_fields::kMetaWithoutStrings;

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

  // `room` is what was set aside for all but the payload.
  [[gnu::always_inline]] void WriteRest(std::byte* frame, size_t room, meta_fields::Writer& meta,
                                        IOBuf& out) const {
    meta.Number(meta_fields::kCorrelationId, static_cast<int64_t>(correlation_id));
    meta.Number(meta_fields::kAttachmentSize, static_cast<int64_t>(attachment.size()));
    std::byte* const payload = meta.position();
    const size_t meta_size = payload - frame - kFrameHeaderSize;
    StoreFrameHeader(frame, FrameKind::kCall, meta_size + payload_size(),
                     static_cast<uint32_t>(meta_size));
    IOBufAccess::Retract(out, room - (payload - frame));
    if (!message.empty()) std::memcpy(payload, message.data(), message.size());
    if (attachment.empty()) return;
    std::memcpy(payload + message.size(), attachment.data(), attachment.size());
  }
};

}  // namespace gdrpc
