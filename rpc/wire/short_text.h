#pragma once

// For method names, where a call to memcmp or memcpy costs more than its work. Both go a word at a
// time, and the last word overlaps the one before.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace gdrpc {

// Calls `step(Word(), offset)` for words that cover `size` bytes, until it returns false.
template <typename Step>
[[gnu::always_inline]] inline bool ForEachWord(size_t size, Step step) {
  if (size >= sizeof(uint64_t)) {
    const size_t last = size - sizeof(uint64_t);
    for (size_t at = 0; at < last; at += sizeof(uint64_t)) {
      if (!step(uint64_t{}, at)) return false;
    }
    return step(uint64_t{}, last);
  }
  if (size >= sizeof(uint32_t)) {
    return step(uint32_t{}, 0) && step(uint32_t{}, size - sizeof(uint32_t));
  }
  return size == 0 || (step(char{}, 0) && step(char{}, size / 2) && step(char{}, size - 1));
}

[[gnu::always_inline]] inline bool SameShortText(std::string_view a, std::string_view b) {
  return a.size() == b.size() && ForEachWord(a.size(), [=](auto word, size_t at) {
           return std::memcmp(a.data() + at, b.data() + at, sizeof(word)) == 0;
         });
}

[[gnu::always_inline]] inline void CopyShortText(std::string_view text, std::byte* to) {
  ForEachWord(text.size(), [=](auto word, size_t at) {
    std::memcpy(to + at, text.data() + at, sizeof(word));
    return true;
  });
}

}  // namespace gdrpc
