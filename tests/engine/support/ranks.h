#ifndef ZEROD_TESTS_ENGINE_SUPPORT_RANKS_H_
#define ZEROD_TESTS_ENGINE_SUPPORT_RANKS_H_

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "zerod/world.h"

namespace zerod {

// Runs `body(rank)` in `size` forked processes. A failed expectation or an exception in any of them
// fails the test.
void RunProcesses(int size, const std::function<void(int rank)>& body);

// Runs `body` on real ranks twice: in shared memory, and then over Gloo and the late transport.
void RunOnRanks(int size, const std::function<void(const World&)>& body);
// Over Gloo only, for tests of memory: malloc does not count shared memory, and the late transport
// makes copies.
void RunOnGloo(int size, const std::function<void(const World&)>& body);
void RunOnLateTransport(int size, const std::function<void(const World&)>& body);

// |actual - expected| <= tolerance * max(1, |expected|), in each element. 0 asks for equality.
testing::AssertionResult Near(const at::Tensor& actual, const at::Tensor& expected,
                              double tolerance);

// `function` throws an exception whose message has all of `parts`.
testing::AssertionResult Throws(const std::function<void()>& function,
                                std::initializer_list<std::string_view> parts);

}  // namespace zerod

#endif  // ZEROD_TESTS_ENGINE_SUPPORT_RANKS_H_
