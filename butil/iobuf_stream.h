#pragma once

#include <cstdint>

#include <google/protobuf/io/zero_copy_stream.h>

#include <gdrpc/butil/iobuf.h>

namespace gdrpc {

// Lets protobuf read an IOBuf in place. The stream ends at the first byte of device memory.
class IOBufInputStream : public google::protobuf::io::ZeroCopyInputStream {
 public:
  explicit IOBufInputStream(IOBuf buffer) : rest_(std::move(buffer)) {}

  bool Next(const void** data, int* size) override;
  void BackUp(int count) override { lent_ -= count; }
  bool Skip(int count) override;
  int64_t ByteCount() const override { return dropped_ + lent_; }

 private:
  IOBuf rest_;
  int64_t dropped_ = 0;
  int lent_ = 0;  // Bytes at the front of rest_ that the reader has.
};

// Lets protobuf write to the end of an IOBuf, which must outlive the stream.
class IOBufOutputStream : public google::protobuf::io::ZeroCopyOutputStream {
 public:
  explicit IOBufOutputStream(IOBuf* buffer) : buffer_(buffer), start_(buffer->size()) {}

  bool Next(void** data, int* size) override;
  void BackUp(int count) override { buffer_->pop_back(count); }
  int64_t ByteCount() const override { return static_cast<int64_t>(buffer_->size() - start_); }

 private:
  IOBuf* buffer_;
  size_t start_;
};

}  // namespace gdrpc
