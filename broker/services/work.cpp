#include "broker/services/work.hpp"

namespace ctxbroker::broker {

auto WorkService::checked(const ipc::Copy& command) const {
  memory_.check(command.to, command.size);
  memory_.check(command.from, command.size);
  return [command](WorkSink& sink, Bytes) {
    if (command.size > 0) sink.copy(command.to, command.from, command.size);
  };
}

auto WorkService::checked(const ipc::CopyBox& command) const {
  const ipc::Box& box = command.box;
  const std::uint64_t size = ipc::reach(box, box.to);
  memory_.check(box.to.address, size);
  memory_.check(box.from.address, ipc::reach(box, box.from));
  return [box, size](WorkSink& sink, Bytes) {
    if (size > 0) sink.copy(box);
  };
}

auto WorkService::checked(const ipc::Fill& command) const {
  const std::uint64_t size = ipc::reach(command);
  memory_.check(command.to, size);
  return [command, size](WorkSink& sink, Bytes) {
    if (size > 0) sink.fill(command);
  };
}

auto WorkService::checked(const ipc::Launch& command, Bytes parameters) const {
  const ModuleService::Function& function = modules_.function(command.function);
  if (parameters.size() != function.parameter_bytes) {
    throw Failure(Code::kProtocol, "a launch has parameters of the wrong size");
  }
  return [code = function.code, shape = command.shape](WorkSink& sink, Bytes bytes) {
    sink.launch(*code, shape, bytes);
  };
}

void WorkService::serve(const ipc::Copy& command) {
  context_.scheduler.submit(command.stream, {}, checked(command));
}

void WorkService::serve(const ipc::CopyBox& command) {
  context_.scheduler.submit(command.stream, {}, checked(command));
}

void WorkService::serve(const ipc::Fill& command) {
  context_.scheduler.submit(command.stream, {}, checked(command));
}

void WorkService::serve(const ipc::Launch& command, Bytes parameters) {
  const auto launch = [work = checked(command, parameters), &tenant = context_.tenant,
                       name = modules_.function(command.function).name](WorkSink& sink,
                                                                        Bytes bytes) {
    tenant.note_launch(name);
    work(sink, bytes);
  };
  context_.scheduler.submit(command.stream, parameters, launch);
}

void WorkService::serve(const ipc::Write& command, Bytes data) {
  memory_.check(command.to, data.size());
  context_.scheduler.submit(command.stream, data,
                            [to = command.to](DriverStream& stream, Bytes bytes) {
                              if (!bytes.empty()) stream.write(to, bytes);
                            });
}

void WorkService::add_work(Graph& graph, ipc::Opcode opcode, Bytes bytes) {
  switch (opcode) {
    case ipc::Opcode::kCopyBox: {
      const auto copy = ipc::take<ipc::CopyBox>(bytes);
      for (const ipc::Pitched& end : {copy.box.to, copy.box.from})
        graph.memory.emplace(end.address, ipc::reach(copy.box, end));
      return checked(copy)(*graph.code, {});
    }
    case ipc::Opcode::kFill: {
      const auto fill = ipc::take<ipc::Fill>(bytes);
      graph.memory.emplace(fill.to, ipc::reach(fill));
      return checked(fill)(*graph.code, {});
    }
    case ipc::Opcode::kLaunch: {
      const auto launch = ipc::take<ipc::Launch>(bytes);
      graph.modules.insert(modules_.function(launch.function).module);
      return checked(launch, bytes)(*graph.code, bytes);
    }
    default:
      throw Failure(Code::kProtocol, "a graph cannot hold this command");
  }
}

ipc::Done WorkService::serve(const ipc::GraphBuild& command) {
  const std::vector<std::byte> blob = device_.take_blob();
  auto graph = std::make_shared<Graph>();
  graph->code = context_.shared.driver.create_graph();
  for (Bytes rest = blob; !rest.empty();) {
    const auto node = ipc::take<ipc::GraphNode>(rest);
    const auto dependencies = ipc::take_many<std::uint32_t>(rest, node.dependencies);
    const Bytes work = ipc::take_bytes(rest, node.bytes);
    graph->code->add_node(dependencies, [&] {
      if (!work.empty()) add_work(*graph, static_cast<ipc::Opcode>(node.opcode), work);
    });
  }
  graph->code->finish();
  graphs_.add(command.graph, std::move(graph));
  return {};
}

void WorkService::serve(const ipc::GraphLaunch& command) {
  for (const auto& [address, size] : graphs_.at(command.graph)->memory)
    memory_.check(address, size);
  const auto replay = [code = graphs_.at(command.graph)->code.get(), &tenant = context_.tenant](
                          DriverStream& stream, Bytes) {
    tenant.note_launch(nullptr);
    stream.replay(*code);
  };
  context_.scheduler.submit(command.stream, {}, replay);
}

}  // namespace ctxbroker::broker
