#pragma once

#include "broker/session/services/large_payloads.hpp"
#include "broker/session/services/memory.hpp"
#include "broker/session/services/service.hpp"

namespace ctxbroker::broker {

/// A session's code. Destroy it only when the session's work has finished.
class ModuleService {
 public:
  using JitReply = WithTail<ipc::JitResult>;

  ModuleService(const SessionContext& context, MemoryService& memory, LargePayloadService& blobs)
      : context_(context), memory_(memory), blobs_(blobs) {}

  Later<JitReply> serve(const ipc::ModuleLoadKnown& command);
  Later<JitReply> serve(const ipc::ModuleLoad& command, Bytes options);
  void serve(const ipc::ModuleUnload& command);
  ipc::Done serve(const ipc::ModuleList& command);
  Later<ipc::Placement> serve(const ipc::GlobalGet& command, Bytes name);

  ipc::Done serve(const ipc::FunctionFind& command, Bytes name);
  Later<WithTail<ipc::FunctionAttributes>> serve(const ipc::FunctionGet& command, Bytes name);
  ipc::FunctionAttributes serve(const ipc::FunctionSet& command);
  Later<ipc::Done> serve(const ipc::LaunchCheck& command);
  std::uint64_t serve(const ipc::Occupancy& command) {
    return functions_.at(command.function).code->occupancy(command);
  }

  Later<JitReply> serve(const ipc::LinkCreate& command, Bytes options);
  Later<JitReply> serve(const ipc::LinkAdd& command, Bytes tail);
  Later<JitReply> serve(const ipc::LinkComplete& command);
  void serve(const ipc::LinkDestroy& command) { linkers_.remove(command.link); }

  /// By attribute, the values that the client has set.
  using Settings = std::map<std::uint32_t, std::int32_t>;
  struct Loaded {
    std::shared_ptr<LoadedImage> image;
    /// Each function under each of the settings that it has had. A launch that waits in a queue, or
    /// in a graph, keeps those that it was made with.
    std::map<std::pair<ipc::Id, Settings>, std::unique_ptr<DriverFunction>> functions;
  };
  struct Function {
    DriverFunction* code;  ///< Valid until the work queued before its module's unloading is done.
    std::size_t parameter_bytes;
    const std::string* name;
    std::shared_ptr<Loaded> module;  ///< For those that need it longer.
    Settings settings;
  };
  /// Throws kProtocol unless the parameters fit the function.
  [[nodiscard]] const Function& function_to_launch(const ipc::Launch& launch, Bytes parameters) {
    const Function& found = functions_.at(launch.function);
    if (parameters.size() != found.parameter_bytes)
      throw Failure(Code::kProtocol, "a launch has parameters of the wrong size");
    return found;
  }

 private:
  struct Module {
    std::shared_ptr<Loaded> code;
    std::vector<ipc::Id> functions;
    std::set<Address> variables;
  };

  [[nodiscard]] Later<JitReply> load(ipc::Id module, ipc::Loading loading,
                                     std::function<CodeCache::Use(JitLog&)> get_entry);
  [[nodiscard]] const std::shared_ptr<LoadedImage>& image_of(ipc::Id module) {
    return modules_.at(module).code->image;
  }

  void note_output_kernel(const std::shared_ptr<LoadedImage>& image) {
    if (image->kernel_with_output() != nullptr) image_with_output_ = image;
  }

  SessionContext context_;
  MemoryService& memory_;
  LargePayloadService& blobs_;
  ObjectTable<Module> modules_{"modules"};
  ObjectTable<Function> functions_{"kernels"};
  ObjectTable<std::shared_ptr<DriverLinker>> linkers_{"linkers"};
  std::weak_ptr<LoadedImage> image_with_output_;
  bool tried_output_ = false;
};

}  // namespace ctxbroker::broker
