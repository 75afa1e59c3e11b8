#include <algorithm>
#include <cstring>
#include <stdexcept>

#include <gdrpc/butil/units.h>
#include <gdrpc/test/rpc/pattern.h>

namespace gdrpc::test {
namespace {

constexpr size_t kStep = 4 * kMiB;

// `offset` is a multiple of 8.
std::string PatternAt(uint64_t seed, size_t offset, size_t size) {
  std::string bytes(size + 8, '\0');
  for (size_t i = 0; i < size; i += 8) {
    uint64_t word = (offset + i + 1 + (seed << 36) + seed) * 0x9e3779b97f4a7c15;
    word ^= word >> 29;
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

template <typename Expected>
testing::AssertionResult Compare(const IOBuf& buffer, Expected expected_at) {
  std::string actual;
  for (size_t offset = 0; offset < buffer.size(); offset += kStep) {
    actual.resize(std::min(kStep, buffer.size() - offset));
    const Status status = buffer.copy_to(actual.data(), actual.size(), offset);
    if (!status.ok()) return testing::AssertionFailure() << status;
    const std::string expected = expected_at(offset, actual.size());
    if (actual == expected) continue;
    const auto wrong = std::mismatch(actual.begin(), actual.end(), expected.begin()).first;
    return testing::AssertionFailure()
           << "byte " << offset + (wrong - actual.begin()) << " is wrong in " << buffer;
  }
  return testing::AssertionSuccess();
}

}  // namespace

std::string Pattern(uint64_t seed, size_t size) { return PatternAt(seed, 0, size); }

IOBuf Fill(IOBuf buffer, uint64_t seed) {
  for (size_t offset = 0; offset < buffer.size(); offset += kStep) {
    const std::string bytes = PatternAt(seed, offset, std::min(kStep, buffer.size() - offset));
    const Status status = buffer.copy_from(bytes.data(), bytes.size(), offset);
    if (!status.ok()) throw std::runtime_error(status.ToString());
  }
  return buffer;
}

testing::AssertionResult Holds(const IOBuf& buffer, uint64_t seed, size_t size) {
  if (buffer.size() != size) {
    return testing::AssertionFailure() << buffer.size() << " bytes instead of " << size;
  }
  return Compare(buffer, [&](size_t offset, size_t part) { return PatternAt(seed, offset, part); });
}

testing::AssertionResult IsAll(const IOBuf& buffer, uint8_t value) {
  if (buffer.empty()) return testing::AssertionFailure() << "the buffer is empty";
  return Compare(buffer,
                 [&](size_t, size_t part) { return std::string(part, static_cast<char>(value)); });
}

}  // namespace gdrpc::test
