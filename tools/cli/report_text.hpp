// What the operations commands show to people. Scripts should read report_json.hpp's instead.
#pragma once

#include <vector>

#include "tools/cli/doctor.hpp"
#include "tools/cli/survey.hpp"
#include "tools/cli/table.hpp"

namespace ctxbroker::cli {

/// One line that says that no broker passed the filter.
[[nodiscard]] std::string no_broker_text(const Survey& survey);

/// A line for each broker that cannot list its clients.
[[nodiscard]] Lines unlisted_text(const Survey& survey);

/// Such as "3 sessions restored, 0 lost".
[[nodiscard]] std::string restart_text(std::uint64_t restored, std::uint64_t lost);

/// For `ps`: a table of the clients.
[[nodiscard]] Lines clients_text(const Survey& survey, std::size_t width);

/// For `top`: a line for each broker, then the clients, those with the most memory first.
[[nodiscard]] Lines frame_text(const Survey& survey, const Rates& rates, std::size_t width);

/// For `status`: a paragraph for each broker.
[[nodiscard]] Lines brokers_text(const Survey& survey);

/// For `doctor`.
[[nodiscard]] Lines findings_text(const std::vector<Finding>& findings);

}  // namespace ctxbroker::cli
