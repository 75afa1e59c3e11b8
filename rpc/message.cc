#include <climits>

#include <google/protobuf/message_lite.h>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/butil/iobuf_stream.h>
#include <gdrpc/rpc/message.h>

namespace gdrpc {

using google::protobuf::MessageLite;

namespace {

[[gnu::cold, gnu::noinline]] Status Incomplete(const MessageLite& message, Code failure) {
  return Error(failure, "the {} lacks required fields: {}", message.GetTypeName(),
               message.InitializationErrorString());
}

[[gnu::cold, gnu::noinline]] Status Oversized(const MessageLite& message, size_t size) {
  return Error(Code::kTooLarge, "the {} has {} bytes, and protobuf's limit is 2 GiB",
               message.GetTypeName(), size);
}

[[gnu::cold, gnu::noinline]] Status Unparsed(size_t size, const MessageLite& message,
                                             Code failure) {
  return Error(failure, "{} bytes do not parse as a {}", size, message.GetTypeName());
}

// The partial forms of parsing log nothing, so a peer cannot fill the log.
inline Status Judge(bool parsed, size_t size, const MessageLite& message, Code failure) {
  if (!parsed) return Unparsed(size, message, failure);
  return message.IsInitialized() ? Status() : Incomplete(message, failure);
}

[[gnu::noinline]] Status ParseRun(std::span<const std::byte> bytes, MessageLite* message,
                                  Code failure) {
  return Judge(message->ParsePartialFromArray(bytes.data(), static_cast<int>(bytes.size())),
               bytes.size(), *message, failure);
}

[[gnu::noinline]] Status ParsePieces(const IOBuf& bytes, MessageLite* message, Code failure) {
  if (bytes.size() > INT_MAX || bytes.has_device_memory()) {
    return Error(failure, "a {} must be in host memory, and below 2 GiB", message->GetTypeName());
  }
  IOBufInputStream stream(bytes);
  return Judge(message->ParsePartialFromZeroCopyStream(&stream), bytes.size(), *message, failure);
}

[[gnu::noinline]] void CopyRun(std::span<const std::byte> bytes, std::string* string,
                               IOBuf* buffer) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (string != nullptr) *string = text;
  if (buffer != nullptr) *buffer = IOBuf(text);
}

[[gnu::noinline]] Status AppendBuffer(const IOBuf& buffer, IOBuf* bytes) {
  if (buffer.has_device_memory()) {
    return {Code::kInvalidArgument, "the request is in device memory: make it an attachment"};
  }
  // Only ordinary blocks are sure not to change once Call has returned.
  size_t offset = 0;
  for (const BlockRef& ref : IOBufAccess::Refs(buffer)) {
    if (ref.block->ordinary) {
      ref.block->AddReference();
      bytes->append(IOBufAccess::Wrap(ref.block, ref.offset, ref.size));
    } else {
      GDRPC_RETURN_IF_ERROR(
          buffer.copy_to(IOBufAccess::Extend(*bytes, ref.size), ref.size, offset));
    }
    offset += ref.size;
  }
  return {};
}

}  // namespace

Status Serialize(const MessageLite& message, IOBuf* bytes) {
  if (!message.IsInitialized()) return Incomplete(message, Code::kInvalidArgument);
  const size_t size = message.ByteSizeLong();
  if (size > INT_MAX) return Oversized(message, size);
  if (size != 0) {
    message.SerializeWithCachedSizesToArray(
        reinterpret_cast<uint8_t*>(IOBufAccess::Extend(*bytes, size)));
  }
  return {};
}

[[gnu::flatten]] Status Parse(const IOBuf& bytes, MessageLite* message, Code failure) {
  std::span<const std::byte> run;
  if (IOBufAccess::AsHostRun(bytes, run) && run.size() <= INT_MAX) {
    return ParseRun(run, message, failure);
  }
  return ParsePieces(bytes, message, failure);
}

Status RequestView::AppendTo(IOBuf* bytes) const {
  if (const auto* message = std::get_if<const MessageLite*>(&source_))
    return Serialize(**message, bytes);
  if (const auto* view = std::get_if<std::string_view>(&source_)) {
    bytes->append(*view);
    return {};
  }
  return AppendBuffer(*std::get<const IOBuf*>(source_), bytes);
}

Status ResponseSlot::Fill(IOBuf&& bytes) const {
  Status status;
  if (message_ != nullptr) {
    status = Parse(bytes, message_, Code::kBadResponse);
  } else if (string_ != nullptr) {
    string_->resize(bytes.size());
    status = bytes.copy_to(string_->data(), bytes.size());
  } else if (buffer_ != nullptr) {
    *buffer_ = std::move(bytes);
    return {};
  }
  bytes.clear();
  return status;
}

Status ResponseSlot::Fill(std::span<const std::byte> bytes) const {
  if (message_ != nullptr) return ParseRun(bytes, message_, Code::kBadResponse);
  if (string_ != nullptr || buffer_ != nullptr) CopyRun(bytes, string_, buffer_);
  return {};
}

}  // namespace gdrpc
