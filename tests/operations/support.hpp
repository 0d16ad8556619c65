// What the tests of a long-running broker share.
//
// They print their figures. With CTXBROKER_LONG_TESTS=1 they run at full size, and also hold the
// figures to their targets, which takes a quiet machine.
#pragma once

#include <chrono>
#include <string>

#include "tests/clientlib/harness.hpp"

namespace ctxbroker::test {

using Clock = std::chrono::steady_clock;

[[nodiscard]] bool long_run();
[[nodiscard]] double milliseconds_since(Clock::time_point start);
void expect_figure(const std::string& name, double value, double at_most);

/// What some processes hold and have used, in all.
struct Usage {
  long descriptors = 0;
  long threads = 0;
  long mappings = 0;
  double heap_mib = 0;
  double cpu_seconds = 0;
  long wake_ups = 0;
};
/// Of the supervisor and its worker.
[[nodiscard]] Usage usage_of(const BrokerStatus& broker);

/// For tests that harm or measure their broker, and so share it with no other.
class OwnBroker : public EveryDriver {
 protected:
  void SetUp() override;

  /// Runs ctxbrokerd in the foreground, and waits until it is ready.
  [[nodiscard]] static Process start_daemon(const std::vector<std::string>& arguments = {},
                                            const std::vector<std::string>& environment = {});
};

#define CTXBROKER_ON_HOST_DRIVER(Suite)                                           \
  INSTANTIATE_TEST_SUITE_P(On, Suite, testing::Values(ctxbroker::Backend::kHost), \
                           [](const auto&) { return "host"; })

/// Fails the test unless a new client gets a right result.
void expect_service(const SessionOptions& options);

}  // namespace ctxbroker::test
