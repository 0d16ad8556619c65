#pragma once

#include <map>
#include <optional>
#include <thread>

#include "broker/journal/descriptor_store.hpp"

namespace ctxbroker::broker {

/// The supervisor's end of the DescriptorStore. It answers on a thread of its own, since each
/// allocation waits for it.
class DescriptorKeeper {
 public:
  explicit DescriptorKeeper(std::size_t capacity) : capacity_(capacity) {}
  DescriptorKeeper(const DescriptorKeeper&) = delete;
  ~DescriptorKeeper() { disconnect(); }

  /// A link for a new worker. The last worker's ends.
  [[nodiscard]] ipc::Fd connect();

 private:
  struct Kept {
    ipc::Fd descriptor;
    bool claimed;  // By the present worker.
  };

  void disconnect();
  void serve(const ipc::Socket& link);

  const std::size_t capacity_;
  std::map<ipc::Token, Kept> kept_;
  std::optional<ipc::Socket> link_;
  std::thread thread_;
};

}  // namespace ctxbroker::broker
