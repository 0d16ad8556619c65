// What a GPU's work is on the host driver.
#pragma once

#include <functional>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::host {

using Task = std::function<void()>;

[[nodiscard]] Task task_for(KernelLaunch launch);
[[nodiscard]] Task task_for(const ipc::Box& box);
[[nodiscard]] Task task_for(const ipc::Fill& fill);

}  // namespace ctxbroker::broker::host
