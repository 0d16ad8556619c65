#pragma once

#include <utility>

#include "broker/services/context.hpp"

namespace ctxbroker::broker {

/// The session's blob, and what concerns the context as a whole.
class DeviceService {
 public:
  explicit DeviceService(const SessionContext& context) : context_(context) {}

  void serve(const ipc::BlobWrite& command, Bytes part);
  WithTail<std::uint64_t> serve(const ipc::BlobRead& command);
  ipc::Done serve(const ipc::Flush& /*command*/) const {
    context_.scheduler.poll();
    return {};
  }
  std::uint64_t serve(const ipc::LimitRaise& command);
  ipc::TensorMap serve(const ipc::TensorMapEncode& command) const {
    return context_.shared.driver.encode(command);
  }
  void serve(const ipc::NoteRefusal& command, Bytes call) const;
  void serve(const ipc::NoteDevice& command) const { context_.tenant.note_device(command.ordinal); }

  [[nodiscard]] std::vector<std::byte> take_blob() { return std::exchange(blob_, {}); }
  void set_blob(std::vector<std::byte> blob) { blob_ = std::move(blob); }

 private:
  SessionContext context_;
  std::vector<Lease> charges_;
  std::vector<std::byte> blob_;
};

}  // namespace ctxbroker::broker
