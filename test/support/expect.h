#pragma once

// Assertions on Status and Result, and waiting on a condition.

#include <chrono>
#include <string>
#include <thread>
#include <utility>

#include <gtest/gtest.h>

#include <gdrpc/butil/status.h>

namespace gdrpc::test {

inline const Status& StatusOf(const Status& status) { return status; }
template <typename T>
const Status& StatusOf(const Result<T>& result) {
  return result.status();
}

template <typename T>
testing::AssertionResult IsOk(const T& outcome) {
  if (StatusOf(outcome).ok()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << StatusOf(outcome).ToString();
}

// Failed with `code`, and with `text` somewhere in its message.
template <typename T>
testing::AssertionResult Failed(const T& outcome, Code code, std::string_view text = {}) {
  const Status& status = StatusOf(outcome);
  if (status.code() == code && status.message().find(text) != std::string_view::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got: " << status.ToString()
                                     << "\nwanted: " << CodeName(code) << " with \"" << text << '"';
}

// The value of a Result that must not fail. A failure throws, which fails the test.
template <typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return std::move(*result);
}

// Polls `condition` until it holds. The limit only keeps a broken test from hanging.
template <typename F>
[[nodiscard]] bool Eventually(F condition, std::chrono::seconds limit = std::chrono::seconds(120)) {
  const auto end = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

}  // namespace gdrpc::test

#define ASSERT_OK(outcome) ASSERT_TRUE(::gdrpc::test::IsOk(outcome))
#define EXPECT_OK(outcome) EXPECT_TRUE(::gdrpc::test::IsOk(outcome))
#define EXPECT_FAILS(...) EXPECT_TRUE(::gdrpc::test::Failed(__VA_ARGS__))
