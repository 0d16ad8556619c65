#pragma once

#include <ctxbroker/export.hpp>
#include <stdexcept>
#include <string>

namespace ctxbroker {

enum class ErrorCode {
  kInvalidArgument = 1,  ///< The call was refused and changed nothing.
  kOutOfMemory,          ///< Free something and go on.
  kLimit,                ///< A stated limit was reached. The call changed nothing.
  kNotFound,             ///< No such kernel, variable or file, or a handle that has expired.
  kBadImage,             ///< The code cannot be loaded on this device.
  kNotSupported,         ///< This backend cannot do that.
  kTimeout,              ///< Other processes did not come in time.
  kMismatch,             ///< Ranks disagree on an operation or on their communicator.
  kPeerFailed,           ///< Another rank died or left.
  kNoDevice,             ///< There is no such GPU, or no NVIDIA driver.
  kVersionMismatch,      ///< The running broker speaks another protocol.
  kBrokerGone,           ///< The broker stopped or cannot start. The session is over.
  kDeviceFault,          ///< A kernel faulted, and this session has lost work.
  kForked,               ///< A forked child used an object of its parent.
  kSystem,               ///< The operating system or the driver refused.
};

/// `what()` is one line that names the cause and, where there is one, the cure.
class CTXBROKER_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace ctxbroker
