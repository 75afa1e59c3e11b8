#include <climits>

#include <google/protobuf/message_lite.h>

#include <gdrpc/butil/block.h>
#include <gdrpc/butil/error.h>
#include <gdrpc/butil/iobuf_stream.h>
#include <gdrpc/rpc/message.h>

namespace gdrpc {

using google::protobuf::MessageLite;

Status Serialize(const MessageLite& message, IOBuf* bytes) {
  if (!message.IsInitialized()) {
    return Error(Code::kInvalidArgument, "the {} lacks required fields: {}", message.GetTypeName(),
                 message.InitializationErrorString());
  }
  const size_t size = message.ByteSizeLong();
  if (size > INT_MAX) {
    return Error(Code::kTooLarge, "the {} has {} bytes, and protobuf's limit is 2 GiB",
                 message.GetTypeName(), size);
  }
  if (size != 0) {
    message.SerializeWithCachedSizesToArray(
        reinterpret_cast<uint8_t*>(IOBufAccess::Extend(*bytes, size)));
  }
  return {};
}

Status Parse(const IOBuf& bytes, MessageLite* message, Code failure) {
  if (bytes.size() > INT_MAX || bytes.has_device_memory()) {
    return Error(failure, "a {} must be in host memory, and below 2 GiB", message->GetTypeName());
  }
  // The partial forms log nothing, so a peer cannot fill the log.
  bool parsed = false;
  if (const IOBuf::Part first = bytes.part(0);
      bytes.empty() || (first.size == bytes.size() && first.data != nullptr)) {
    parsed = message->ParsePartialFromArray(first.data, static_cast<int>(first.size));
  } else {
    IOBufInputStream stream(bytes);
    parsed = message->ParsePartialFromZeroCopyStream(&stream);
  }
  if (!parsed) {
    return Error(failure, "{} bytes do not parse as a {}", bytes.size(), message->GetTypeName());
  }
  if (message->IsInitialized()) return {};
  return Error(failure, "the {} lacks required fields: {}", message->GetTypeName(),
               message->InitializationErrorString());
}

Status RequestView::AppendTo(IOBuf* bytes) const {
  if (const auto* message = std::get_if<const MessageLite*>(&source_))
    return Serialize(**message, bytes);
  if (const auto* view = std::get_if<std::string_view>(&source_)) {
    bytes->append(*view);
    return {};
  }
  const IOBuf& buffer = *std::get<const IOBuf*>(source_);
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

Status ResponseSlot::Fill(IOBuf&& bytes) const {
  IOBuf taken = std::move(bytes);
  if (message_ != nullptr) return Parse(taken, message_, Code::kBadResponse);
  if (string_ != nullptr) {
    string_->resize(taken.size());
    return taken.copy_to(string_->data(), taken.size());
  }
  if (buffer_ != nullptr) *buffer_ = std::move(taken);
  return {};
}

}  // namespace gdrpc
