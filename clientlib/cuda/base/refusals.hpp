// Tells the user, and a broker for `ctxbroker status`, of the calls that the drop-ins refuse.
#pragma once

#include <string_view>

#include "clientlib/core/session/session.hpp"

namespace ctxbroker::cuda {

/// Says once on standard error that the call `name` is not supported, and has a broker count it.
void report_refusal(std::string_view name);

/// Makes the session's broker count the refusals, earlier ones included, unless another broker
/// already does. `session` must live as long as the process.
void send_refusals_to(core::Session& session);

}  // namespace ctxbroker::cuda
