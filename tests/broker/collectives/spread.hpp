// What the tests of ranks on several brokers share.
#pragma once

#include <cstdlib>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "tests/support/sandbox.hpp"

namespace ctxbroker::test {

/// Keeps the brokers that start from now on, and their NCCL, on loopback.
inline void stay_on_loopback() {
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
}

[[nodiscard]] inline Session session_on(int broker, SessionOptions options = {Backend::kHost}) {
  options.broker = "broker" + std::to_string(broker);
  return Session(options);
}

/// Runs body(0) to body(count - 1) at once. An exception fails the test.
inline void concurrently(std::size_t count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < static_cast<int>(count); ++i) {
    threads.emplace_back([&, i] {
      try {
        body(i);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "thread " << i << ": " << error.what();
      }
    });
  }
}

}  // namespace ctxbroker::test
