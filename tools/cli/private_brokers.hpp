// The brokers of a run with --private.
#pragma once

#include <string>

namespace ctxbroker::cli {

/// A name that no broker has. Its prefix tells the broker to leave no files behind.
[[nodiscard]] std::string new_private_name();

/// Stops the brokers of that name, on any GPU, and those that --brokers numbered after it. Gives
/// their clients a few seconds to leave, and leaves a broker that keeps one to its idle exit.
void stop_private_brokers(const std::string& name);

}  // namespace ctxbroker::cli
