// What this process tells a broker about itself and its job.
#pragma once

#include "ipc/handshake.hpp"

namespace ctxbroker::core {

/// From $CTXBROKER_JOB, $CTXBROKER_PRIORITY and $CTXBROKER_LIMITS. Throws kInvalidValue.
///
/// The last is a list such as "a=8589934592,b=250000000/1000000000": for each limit a key, and
/// either bytes or a share of the GPU.
[[nodiscard]] ipc::JobTerms job_terms();

[[nodiscard]] ipc::Hello own_hello();

}  // namespace ctxbroker::core
