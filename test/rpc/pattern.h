#pragma once

// Bytes that depend on a seed and on their position, in any kind of memory.

#include <cstddef>
#include <cstdint>
#include <string>

#include <gtest/gtest.h>

#include <gdrpc/butil/iobuf.h>

namespace gdrpc::test {

std::string Pattern(uint64_t seed, size_t size);

// Writes the pattern to the memory that `buffer` refers to, and returns `buffer`.
IOBuf Fill(IOBuf buffer, uint64_t seed);

// Whether `buffer` is exactly `size` bytes of the pattern.
testing::AssertionResult Holds(const IOBuf& buffer, uint64_t seed, size_t size);
// Whether every byte is `value`, and there is at least one.
testing::AssertionResult IsAll(const IOBuf& buffer, uint8_t value);

}  // namespace gdrpc::test
