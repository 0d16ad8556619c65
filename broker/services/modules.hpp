#pragma once

#include "broker/services/context.hpp"
#include "broker/services/memory.hpp"

namespace ctxbroker::broker {

/// A session's code. Destroy it only when the session's work has finished.
class ModuleService {
 public:
  ModuleService(const SessionContext& context, MemoryService& memory)
      : context_(context), memory_(memory) {}

  void serve(const ipc::ImagePart& command, Bytes part);
  ipc::Done serve(const ipc::ModuleLoad& command);
  void serve(const ipc::ModuleUnload& command);
  WithTail<ipc::FunctionLimits> serve(const ipc::FunctionGet& command, Bytes name);
  ipc::Placement serve(const ipc::GlobalGet& command, Bytes name);

  struct Function {
    DriverFunction* code;  ///< Valid until the work queued before its module's unloading is done.
    std::size_t parameter_bytes;
  };
  [[nodiscard]] const Function& function(ipc::Id id) { return functions_.at(id); }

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

  SessionContext context_;
  MemoryService& memory_;
  std::vector<std::byte> image_;
  Objects<Module> modules_{"modules"};
  Objects<Function> functions_{"kernels"};
};

}  // namespace ctxbroker::broker
