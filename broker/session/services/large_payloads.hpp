#pragma once

#include <utility>

#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// The session's blob: a command's input or output that is too large for one record of the ring.
class LargePayloadService {
 public:
  void serve(const ipc::BlobWrite& command, Bytes piece);
  WithTail<std::uint64_t> serve(const ipc::BlobRead& command);

  [[nodiscard]] std::vector<std::byte> take_blob() { return std::exchange(blob_, {}); }
  void set_blob(std::vector<std::byte> blob) { blob_ = std::move(blob); }

 private:
  std::vector<std::byte> blob_;
};

}  // namespace ctxbroker::broker
