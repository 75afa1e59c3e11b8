#pragma once

// Turns bytes from a user or a peer into text that is safe in a log line. Internal.

#include <string>
#include <string_view>

namespace gdrpc {

// In double quotes, with control characters and invalid UTF-8 escaped, cut after `limit` bytes.
std::string Quote(std::string_view bytes, size_t limit = 200);

// Text that needs no escape but for quotes comes back as it is; anything else as Quote gives it.
std::string Printable(std::string_view bytes, size_t limit = 2000);

std::string_view TrimSpace(std::string_view text);

// Whether `text` is `word`, but for case and surrounding space.
bool IsWord(std::string_view text, std::string_view word);

}  // namespace gdrpc
