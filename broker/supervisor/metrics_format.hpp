#pragma once

#include <string>

#include "ipc/admin.hpp"
#include "ipc/folder.hpp"

namespace ctxbroker::broker {

/// A broker's report in Prometheus's text format.
[[nodiscard]] std::string format_metrics(const ipc::BrokerId& id, const ipc::Answer& answer,
                                         const ipc::FullReport& full_report);

}  // namespace ctxbroker::broker
