#include "tools/cli/private_brokers.hpp"

#include <chrono>
#include <ctxbroker/admin.hpp>
#include <ctxbroker/error.hpp>
#include <thread>

#include "tools/cli/unique.hpp"

namespace ctxbroker::cli {
namespace {

using namespace std::chrono_literals;

/// Returns whether none is left.
bool stop_idle(const std::string& name) {
  bool all_stopped = true;
  for (const BrokerStatus& broker : list_brokers()) {
    if (broker.name != name && !broker.name.starts_with(name + '-')) continue;
    try {
      stop_broker(broker);
    } catch (const Error&) {
      all_stopped = false;
    }
  }
  return all_stopped;
}

}  // namespace

std::string new_private_name() { return "private-" + random_hex(12); }

void stop_private_brokers(const std::string& name) {
  // Workers often end a moment after the command that started them.
  for (auto pause = 50ms; !stop_idle(name) && pause < 5s; pause *= 2) {
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace ctxbroker::cli
