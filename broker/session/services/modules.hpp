#pragma once

#include "broker/session/services/large_payloads.hpp"
#include "broker/session/services/memory.hpp"
#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// A session's code. Destroy it only when the session's work has finished.
class ModuleService {
 public:
  ModuleService(const SessionContext& context, MemoryService& memory, LargePayloadService& blobs)
      : context_(context), memory_(memory), blobs_(blobs) {}

  WithTail<ipc::JitResult> serve(const ipc::ModuleLoad& command, Bytes options);
  void serve(const ipc::ModuleUnload& command);
  ipc::Done serve(const ipc::ModuleList& command);
  ipc::Placement serve(const ipc::GlobalGet& command, Bytes name);

  ipc::Done serve(const ipc::FunctionFind& command, Bytes name);
  WithTail<ipc::FunctionAttributes> serve(const ipc::FunctionGet& command, Bytes name);
  ipc::FunctionAttributes serve(const ipc::FunctionSet& command);
  ipc::Done serve(const ipc::LaunchCheck& command) {
    function(command.function).code->check_launch(command.shape);
    return {};
  }
  std::uint64_t serve(const ipc::Occupancy& command) {
    return function(command.function).code->occupancy(command);
  }

  WithTail<ipc::JitResult> serve(const ipc::LinkCreate& command, Bytes options);
  WithTail<ipc::JitResult> serve(const ipc::LinkAdd& command, Bytes tail);
  WithTail<ipc::JitResult> serve(const ipc::LinkComplete& command);
  void serve(const ipc::LinkDestroy& command) { linkers_.remove(command.link); }

  struct Function {
    DriverFunction* code;  ///< Valid until the work queued before its module's unloading is done.
    std::size_t parameter_bytes;
    const std::string* name;
    Lease module;  ///< For those that need it longer.
  };
  /// Throws kProtocol unless the parameters fit the function.
  [[nodiscard]] const Function& function_to_launch(const ipc::Launch& launch, Bytes parameters) {
    const Function& found = function(launch.function);
    if (parameters.size() != found.parameter_bytes)
      throw Failure(Code::kProtocol, "a launch has parameters of the wrong size");
    return found;
  }

 private:
  struct Loaded {
    std::unique_ptr<DriverModule> code;
    std::vector<std::unique_ptr<DriverFunction>> functions;
  };
  struct Module {
    Loaded* loaded;
    Lease lease;  // Owns `loaded`.
    std::vector<ipc::Id> functions;
    std::set<Address> variables;
  };

  [[nodiscard]] const Function& function(ipc::Id id) { return functions_.at(id); }
  [[nodiscard]] DriverModule& code_of(ipc::Id module) { return *modules_.at(module).loaded->code; }

  SessionContext context_;
  MemoryService& memory_;
  LargePayloadService& blobs_;
  ObjectTable<Module> modules_{"modules"};
  ObjectTable<Function> functions_{"kernels"};
  ObjectTable<std::unique_ptr<DriverLinker>> linkers_{"linkers"};
};

}  // namespace ctxbroker::broker
