#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>

#include "tests/tools/cli/installation.hpp"

namespace ctxbroker::test {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

/// An Installation, with clients and brokers for the operations commands to look at.
class Operator : public Installation {
 protected:
  /// Of `ctxbroker ARGUMENTS`, which must end with this status.
  std::string output(const Words& arguments, int status = 0, const Words& environment = {}) const;
  /// The same with --json.
  json report(Words arguments, int status = 0, const Words& environment = {}) const;

  /// A child that runs `body`. Returns once that has called stay().
  [[nodiscard]] static Process start(const std::function<void()>& body);
  [[noreturn]] static void stay();

  /// A child that holds a session, under these NAME=VALUE settings.
  [[nodiscard]] static Process client(const Words& environment = {});

  /// Listens at "`id`.sock" and answers as release 9.9.9, with a protocol that is not ours.
  [[nodiscard]] Process future_broker(const std::string& id = "host-0.future") const;

  /// The file that version_teller.cpp builds.
  [[nodiscard]] static std::string version_teller();
};

}  // namespace ctxbroker::test
