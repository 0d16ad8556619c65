// Fixtures that give each test brokers of its own.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <ctxbroker/ctxbroker.hpp>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tests/support/process.hpp"

namespace ctxbroker::test {

/// The UUID of the first GPU, if there is one. This process does not load the driver.
[[nodiscard]] const std::optional<std::string>& first_gpu();

/// Points $CTXBROKER_DIR at a fresh folder. At the end it stops the brokers that run there, and
/// fails the test if a sanitizer reported anything in their logs.
class Sandbox : public testing::Test {
 protected:
  Sandbox();
  ~Sandbox() override;

  /// A folder for the test's own files.
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }
  [[nodiscard]] std::filesystem::path sockets() const { return sockets_; }
  /// The pids of the brokers that run in this sandbox.
  [[nodiscard]] std::vector<pid_t> brokers() const;

  /// Points $CTXBROKER_DIR and sockets() at `folder`, or back at this test's own.
  void use_sockets(const std::filesystem::path& folder);
  void use_own_sockets() { use_sockets(folder_ / "run"); }

 private:
  std::filesystem::path folder_;
  std::filesystem::path sockets_;
};

/// A Sandbox for tests that run over both drivers. It sets $CTXBROKER_BACKEND, and skips the CUDA
/// case where there is no GPU. Derive a suite from it, then name it in CTXBROKER_ON_EVERY_DRIVER.
///
/// A context takes a second to make, so the CUDA cases of one process share their brokers, each
/// starting once those have no session left. use_own_sockets() opts out.
class EveryDriver : public Sandbox, public testing::WithParamInterface<Backend> {
 protected:
  void SetUp() override;

  [[nodiscard]] static bool on_gpu() { return GetParam() == Backend::kCuda; }
  /// Options that work in forked children too.
  [[nodiscard]] static SessionOptions options();
};

#define CTXBROKER_ON_EVERY_DRIVER(Suite)                                                \
  INSTANTIATE_TEST_SUITE_P(                                                             \
      On, Suite, testing::Values(ctxbroker::Backend::kHost, ctxbroker::Backend::kCuda), \
      [](const auto& driver) { return std::string(ctxbroker::name_of(driver.param)); })

/// Of the session's broker. Throws if that has ended.
[[nodiscard]] BrokerStatus status_of(const Session& session);

/// Whether `call` throws an Error with this code whose message contains `text`.
[[nodiscard]] testing::AssertionResult throws(ErrorCode code, const std::string& text,
                                              const std::function<void()>& call);

}  // namespace ctxbroker::test
