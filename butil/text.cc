#include <strings.h>

#include <algorithm>

#include <fmt/format.h>

#include <gdrpc/butil/text.h>

namespace gdrpc {

std::string Quote(std::string_view bytes, size_t limit) {
  return fmt::format("{:?}{}", bytes.substr(0, limit), bytes.size() > limit ? "..." : "");
}

std::string Printable(std::string_view bytes, size_t limit) {
  std::string quoted = Quote(bytes, limit);
  const size_t harmless_escapes =
      std::count_if(bytes.begin(), bytes.end(), [](char c) { return c == '"' || c == '\\'; });
  const bool plain = bytes.size() <= limit && quoted.size() == bytes.size() + harmless_escapes + 2;
  return plain ? std::string(bytes) : quoted;
}

std::string_view TrimSpace(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool IsWord(std::string_view text, std::string_view word) {
  text = TrimSpace(text);
  return text.size() == word.size() && strncasecmp(text.data(), word.data(), word.size()) == 0;
}

}  // namespace gdrpc
