#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "clientlib/core/stream.hpp"

namespace ctxbroker::core {

/// A kernel. It lives as long as its module.
class Function {
 public:
  /// Checks the shape as the driver would. `packed` has ipc::packed_size(parameters) bytes.
  void launch(Stream& stream, const ipc::LaunchShape& shape, Bytes packed) const;

  Session* session;
  ipc::Id id;
  std::string name;
  ipc::FunctionLimits limits;
  std::vector<ipc::Parameter> parameters;
};

/// Thread-safe.
class Module {
 public:
  Module(SessionRef session, Bytes image);
  Module(const Module&) = delete;
  ~Module();

  /// Both throw kNotFound, and ask the broker only once for each name.
  [[nodiscard]] Function& function(std::string_view name);
  [[nodiscard]] ipc::Placement global(std::string_view name);

 private:
  SessionRef session_;
  ipc::Id id_ = session_->new_id();
  std::mutex mutex_;
  std::map<std::string, Function, std::less<>> functions_;
  std::map<std::string, ipc::Placement, std::less<>> globals_;
};

}  // namespace ctxbroker::core
