// Counts the calls that the drop-in refuses, for `ctxbroker status`.
#pragma once

#include <string_view>

#include "clientlib/core/session.hpp"

namespace ctxbroker::cuda {

void count_refusal(std::string_view call);
/// Tells the session's broker of those that no broker has heard of.
void pass_on_refusals(core::Session& session);

}  // namespace ctxbroker::cuda
