// Which brokers a command is about, and what they say.
#pragma once

#include <ctxbroker/admin.hpp>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace ctxbroker::cli {

/// The value of --gpu: an index, the start of a UUID, or a gpu_label().
class GpuChoice {
 public:
  /// Throws std::invalid_argument.
  explicit GpuChoice(std::string text);

  /// For an index and a real GPU this asks the driver, once, and throws if that has no GPU.
  [[nodiscard]] bool matches(const BrokerStatus& broker) const;

 private:
  std::string text_;
  std::optional<std::size_t> index_;
  mutable std::optional<std::vector<std::string>> uuids_;
};

/// An unset field lets every broker pass.
struct Filter {
  std::optional<std::string> name;
  std::optional<GpuChoice> gpu;
  std::optional<Backend> backend;
};

/// A copy of a BrokerReport, whose clients can be sorted.
struct SurveyedBroker : BrokerStatus {
  BrokerDetails details;
  std::map<std::uint64_t, ClientDetails> client_details;  ///< By session.
};

struct Survey {
  std::vector<SurveyedBroker> brokers;
  std::size_t filtered_out = 0;
  /// The pids that have used more than one device or GPU, on any broker, filtered out or not.
  std::set<int> on_several_devices;
};

[[nodiscard]] Survey take_survey(const Filter& filter);

/// Launches per second, by the broker's pid and the session's number.
using Rates = std::map<std::pair<int, std::uint64_t>, double>;

/// For each client of `now`: since `before`, or since it attached if it is not in there.
[[nodiscard]] Rates launch_rates(const Survey& before, const Survey& now);

/// Whether its supervisor has answered, so that its age, restarts and last fault are known.
[[nodiscard]] inline bool has_history(const BrokerStatus& broker) {
  return broker.max_sessions != 0;
}

/// "host-0", or the first part of the UUID, such as "GPU-5e1f03a7".
[[nodiscard]] std::string gpu_label(const BrokerStatus& broker);

/// Such as "broker default on GPU-5e1f03a7".
[[nodiscard]] std::string title(const BrokerStatus& broker);

/// "1 client", "2 clients".
[[nodiscard]] std::string counted(std::uint64_t count, const std::string& noun);

}  // namespace ctxbroker::cli
