#pragma once

// Builds failed Status values. Internal.

#include <string>
#include <utility>

#include <fmt/core.h>

#include <gdrpc/butil/status.h>

namespace gdrpc {

template <typename... Args>
[[gnu::cold]] Status Error(Code code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::vformat(format, fmt::make_format_args(args...))};
}

// The same failure, with what was being attempted in front of its message.
[[gnu::cold]] inline Status WithContext(std::string_view context, const Status& cause) {
  return Error(cause.code(), "{}: {}", context, cause.message());
}

std::string ErrnoText(int error);

}  // namespace gdrpc
