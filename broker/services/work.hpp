#pragma once

#include "broker/services/context.hpp"
#include "broker/services/device.hpp"
#include "broker/services/memory.hpp"
#include "broker/services/modules.hpp"

namespace ctxbroker::broker {

/// Checks copies, fills and launches, and hands them to the scheduler or to a graph.
class WorkService {
 public:
  WorkService(const SessionContext& context, MemoryService& memory, ModuleService& modules,
              DeviceService& device)
      : context_(context), memory_(memory), modules_(modules), device_(device) {}

  void serve(const ipc::Copy& command);
  void serve(const ipc::CopyBox& command);
  void serve(const ipc::Write& command, Bytes data);
  void serve(const ipc::Fill& command);
  void serve(const ipc::Launch& command, Bytes parameters);

  ipc::Done serve(const ipc::GraphBuild& command);
  void serve(const ipc::GraphLaunch& command);
  void serve(const ipc::GraphDestroy& command) {
    context_.scheduler.retire(graphs_.remove(command.graph));
  }

 private:
  struct Graph {
    std::set<Lease> modules;
    /// What its copies and fills name. That may have been freed by the time of a launch.
    std::set<std::pair<Address, std::uint64_t>> memory;
    std::unique_ptr<DriverGraph> code;
  };

  // Each checks a command, and returns what passes it to a WorkSink, along with the command's tail.

  auto checked(const ipc::Copy& command) const;
  auto checked(const ipc::CopyBox& command) const;
  auto checked(const ipc::Fill& command) const;
  auto checked(const ipc::Launch& command, Bytes parameters) const;

  void add_work(Graph& graph, ipc::Opcode opcode, Bytes bytes);

  SessionContext context_;
  MemoryService& memory_;
  ModuleService& modules_;
  DeviceService& device_;
  Objects<std::shared_ptr<Graph>> graphs_{"graphs"};
};

}  // namespace ctxbroker::broker
