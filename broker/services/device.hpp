#pragma once

#include <utility>

#include "broker/services/context.hpp"

namespace ctxbroker::broker {

/// The session's blob, and what concerns the context as a whole.
class DeviceService {
 public:
  explicit DeviceService(const SessionContext& context) : driver_(context.shared.driver) {}

  void serve(const ipc::BlobWrite& command, Bytes part);
  WithTail<std::uint64_t> serve(const ipc::BlobRead& command);
  static ipc::Done serve(const ipc::Flush& /*command*/) { return {}; }
  std::uint64_t serve(const ipc::LimitRaise& command) {
    return driver_.raise_limit(command.limit, command.at_least);
  }
  ipc::TensorMap serve(const ipc::TensorMapEncode& command) { return driver_.encode(command); }

  [[nodiscard]] std::vector<std::byte> take_blob() { return std::exchange(blob_, {}); }
  void set_blob(std::vector<std::byte> blob) { blob_ = std::move(blob); }

 private:
  Driver& driver_;
  std::vector<std::byte> blob_;
};

}  // namespace ctxbroker::broker
