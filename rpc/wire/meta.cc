#include <cstring>

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/butil/segment_cursor.h>
#include <gdrpc/rpc/wire/meta.h>

namespace gdrpc {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr uint32_t NumberTag(uint32_t field) { return field << 3; }
constexpr uint32_t BytesTag(uint32_t field) { return field << 3 | 2; }

// RpcMeta.
constexpr uint32_t kRequest = BytesTag(1);
constexpr uint32_t kResponse = BytesTag(2);
constexpr uint32_t kCompressType = NumberTag(3);
constexpr uint32_t kCorrelationId = NumberTag(4);
constexpr uint32_t kAttachmentSize = NumberTag(5);
constexpr uint32_t kStreamSettings = BytesTag(8);
constexpr uint32_t kContentType = NumberTag(10);
constexpr uint32_t kChecksumType = NumberTag(11);
constexpr uint32_t kFlags = NumberTag(1000);
constexpr uint32_t kCargo = BytesTag(1001);
// RequestMeta.
constexpr uint32_t kService = BytesTag(1);
constexpr uint32_t kMethod = BytesTag(2);
constexpr uint32_t kTimeoutMs = NumberTag(8);
// ResponseMeta.
constexpr uint32_t kErrorCode = NumberTag(1);
constexpr uint32_t kErrorText = BytesTag(2);

// Smaller buffers are cheaper to copy than to share.
constexpr size_t kShareFrom = 4096;

// Reads the fields of one message. A CodedInputStream costs more to set up than a meta takes to
// read, so one is made only to skip a field.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : at_(bytes.data()), end_(at_ + bytes.size()) {}

  // `field` gets each tag, and returns whether it could read or skip the value.
  template <typename Field>
  [[gnu::always_inline]] bool ForEach(Field field) {
    for (uint32_t tag = 0; at_ != end_;) {
      if (!Read(tag) || !field(tag)) return false;
    }
    return true;
  }

  template <typename T>
  [[gnu::always_inline]] bool Read(T& number) {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && at_ != end_; shift += 7) {
      const auto byte = static_cast<uint8_t>(*at_++);
      value |= uint64_t{byte & 0x7fU} << shift;
      if (byte < 0x80) {
        number = static_cast<T>(value);
        return true;
      }
    }
    return false;
  }

  [[gnu::always_inline]] bool Read(std::string_view& bytes) {
    size_t size = 0;
    if (!Read(size) || size > static_cast<size_t>(end_ - at_)) return false;
    bytes = {std::exchange(at_, at_ + size), size};
    return true;
  }

  bool Skip(uint32_t tag) {
    CodedInputStream in(reinterpret_cast<const uint8_t*>(at_), static_cast<int>(end_ - at_));
    const bool skipped = WireFormatLite::SkipField(&in, tag);
    at_ += in.CurrentPosition();
    return skipped;
  }

 private:
  const char* at_;
  const char* end_;
};

bool ReadRequest(std::string_view bytes, Meta& meta) {
  meta.is_request = true;
  Reader in(bytes);
  const bool ok = in.ForEach([&](uint32_t tag) {
    if (tag == kService) return in.Read(meta.service);
    if (tag == kMethod) return in.Read(meta.method);
    return tag == kTimeoutMs ? in.Read(meta.timeout_ms) : in.Skip(tag);
  });
  return ok && meta.service.data() != nullptr && meta.method.data() != nullptr;
}

bool ReadResponse(std::string_view bytes, Meta& meta) {
  Reader in(bytes);
  return in.ForEach([&](uint32_t tag) {
    if (tag == kErrorCode) return in.Read(meta.error_code);
    return tag == kErrorText ? in.Read(meta.error_text) : in.Skip(tag);
  });
}

bool ReadMeta(std::string_view bytes, Meta& meta) {
  Reader in(bytes);
  return in.ForEach([&](uint32_t tag) {
    std::string_view nested;
    switch (tag) {
      case kRequest:
        return in.Read(nested) && ReadRequest(nested, meta);
      case kResponse:
        return in.Read(nested) && ReadResponse(nested, meta);
      case kCompressType:
        return in.Read(meta.compress_type);
      case kCorrelationId:
        return in.Read(meta.correlation_id);
      case kAttachmentSize:
        return in.Read(meta.attachment_size);
      case kStreamSettings:
        meta.wants_stream = true;
        return in.Skip(tag);
      case kContentType:
        return in.Read(meta.content_type);
      case kChecksumType:
        return in.Read(meta.checksum_type);
      case kFlags:
        return in.Read(meta.flags);
      case kCargo:
        return in.Read(meta.cargo);
      default:
        return in.Skip(tag);
    }
  });
}

// The two sinks that the fields are put into: the first measures, the second writes.
struct Measure {
  void Varint(uint64_t value) { size += CodedOutputStream::VarintSize64(value); }
  void Raw(std::string_view bytes) { size += bytes.size(); }
  size_t size = 0;
};

struct Write {
  void Varint(uint64_t value) { at = CodedOutputStream::WriteVarint64ToArray(value, at); }
  void Raw(std::string_view bytes) {
    if (!bytes.empty()) std::memcpy(at, bytes.data(), bytes.size());
    at += bytes.size();
  }
  uint8_t* at;
};

template <typename Sink>
[[gnu::always_inline]] inline void PutNumber(Sink& sink, uint32_t tag, int64_t value) {
  if (value == 0) return;
  sink.Varint(tag);
  sink.Varint(value);
}

template <typename Sink>
[[gnu::always_inline]] inline void PutBytes(Sink& sink, uint32_t tag, std::string_view bytes) {
  sink.Varint(tag);
  sink.Varint(bytes.size());
  sink.Raw(bytes);
}

template <typename Sink>
void PutNested(Sink& sink, const Meta& meta) {
  if (meta.is_request) {
    PutBytes(sink, kService, meta.service);
    PutBytes(sink, kMethod, meta.method);
    PutNumber(sink, kTimeoutMs, meta.timeout_ms);
  } else {
    PutNumber(sink, kErrorCode, meta.error_code);
    if (!meta.error_text.empty()) PutBytes(sink, kErrorText, meta.error_text);
  }
}

template <typename Sink>
void PutRest(Sink& sink, const Meta& meta) {
  PutNumber(sink, kCorrelationId, static_cast<int64_t>(meta.correlation_id));
  PutNumber(sink, kAttachmentSize, meta.attachment_size);
  PutNumber(sink, kFlags, meta.flags);
  if (!meta.cargo.empty()) PutBytes(sink, kCargo, meta.cargo);
}

std::byte* CopyOut(IOBuf& from, std::byte* to) {
  if (from.empty()) return to;
  for (SegmentCursor cursor(from); !cursor.done();) {
    const Segment segment = cursor.Next();
    std::memcpy(to, segment.data, segment.size);
    to += segment.size;
  }
  from.clear();
  return to;
}

// A frame may wait in the outbox after its call has ended, so it shares only blocks that nobody can
// write to again, and that no pool is waiting for.
void ShareOrCopy(IOBuf& from, IOBuf& out) {
  while (!from.empty()) {
    const BlockRef ref = IOBufAccess::Refs(from).front();
    const Block& block = *ref.block;
    const bool frozen =
        block.ordinary || (!block.outside && block.region == nullptr && block.unique());
    IOBuf part = from.cut(ref.size);
    if (frozen && ref.size >= kShareFrom) {
      out.append(std::move(part));
    } else {
      CopyOut(part, IOBufAccess::Extend(out, ref.size));
    }
  }
}

}  // namespace

bool ReadCallFrame(const Frame& frame, CallFrame& call) {
  if (!ReadMeta({reinterpret_cast<const char*>(frame.body.data()), frame.word}, call.meta)) {
    return false;
  }
  call.message = frame.body.subspan(frame.word);
  const auto attachment_size = static_cast<size_t>(call.meta.attachment_size);
  if (attachment_size <= call.message.size()) {
    call.attachment = call.message.last(attachment_size);
    call.message = call.message.first(call.message.size() - attachment_size);
  }
  return true;
}

Status CheckCallFrame(const CallFrame& call, Code code) {
  const Meta& meta = call.meta;
  if (static_cast<size_t>(meta.attachment_size) != call.attachment.size()) {
    return Error(code, "the attachment's size is given as {}, but {} bytes follow the meta",
                 meta.attachment_size, call.message.size());
  }
  if (meta.compress_type != 0) {
    return Error(code, "compression (type {}) is not supported", meta.compress_type);
  }
  // brpc accepts a checksum of an unknown type unchecked. One that was meant to be checked is not.
  if (meta.checksum_type == 1) return {code, "CRC32C checksums are not supported"};
  if (meta.content_type != 0) {
    return Error(code, "content type {} is not supported: send binary protobuf", meta.content_type);
  }
  if (meta.wants_stream) return {code, "streams are not supported"};
  return {};
}

void WriteCallFrame(Meta& meta, IOBuf& message, IOBuf& attachment, IOBuf& out) {
  meta.attachment_size = static_cast<int32_t>(attachment.size());
  Measure nested;
  PutNested(nested, meta);
  Measure whole{1 + nested.size};
  whole.Varint(nested.size);
  PutRest(whole, meta);

  const size_t rest = message.size() + attachment.size();
  const bool small = rest < kShareFrom;
  std::byte* frame = IOBufAccess::Extend(out, kFrameHeaderSize + whole.size + (small ? rest : 0));
  StoreFrameHeader(frame, FrameKind::kCall, whole.size + rest, static_cast<uint32_t>(whole.size));
  Write write{reinterpret_cast<uint8_t*>(frame + kFrameHeaderSize)};
  write.Varint(meta.is_request ? kRequest : kResponse);
  write.Varint(nested.size);
  PutNested(write, meta);
  PutRest(write, meta);

  if (small) {
    CopyOut(attachment, CopyOut(message, reinterpret_cast<std::byte*>(write.at)));
  } else {
    ShareOrCopy(message, out);
    ShareOrCopy(attachment, out);
  }
}

}  // namespace gdrpc
