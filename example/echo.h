#pragma once

#include <string_view>

#include <gdrpc/example/echo.pb.h>

namespace example {

inline constexpr std::string_view kEchoMethod = "example.EchoService/Echo";

}  // namespace example
