#include "broker/session/services/launches_and_copies.hpp"

namespace ctxbroker::broker {

void LaunchAndCopyService::serve(const ipc::Copy& command) {
  memory_.check(command.to, command.size);
  memory_.check(command.from, command.size);
  context_.sequencer.submit(command.stream, {}, [command](DriverStream& stream, Bytes) {
    if (command.size > 0) stream.copy(command.to, command.from, command.size);
  });
}

void LaunchAndCopyService::serve(const ipc::CopyBox& command) {
  const ipc::Box& box = command.box;
  const std::uint64_t size = ipc::extent_bytes(box, box.to);
  memory_.check(box.to.address, size);
  memory_.check(box.from.address, ipc::extent_bytes(box, box.from));
  context_.sequencer.submit(command.stream, {}, [box, size](DriverStream& stream, Bytes) {
    if (size > 0) stream.copy(box);
  });
}

void LaunchAndCopyService::serve(const ipc::Fill& command) {
  const std::uint64_t size = ipc::extent_bytes(command);
  memory_.check(command.to, size);
  context_.sequencer.submit(command.stream, {}, [command, size](DriverStream& stream, Bytes) {
    if (size > 0) stream.fill(command);
  });
}

void LaunchAndCopyService::serve(const ipc::Launch& command, Bytes parameters) {
  const ModuleService::Function& function = modules_.function_to_launch(command, parameters);
  const auto launch = [code = function.code, name = function.name, shape = command.shape,
                       &kernels = context_.client.kernels](DriverStream& stream, Bytes bytes) {
    kernels.note_launch(name);
    stream.launch(*code, shape, bytes);
  };
  context_.sequencer.submit(command.stream, parameters, launch);
}

void LaunchAndCopyService::serve(const ipc::Write& command, Bytes data) {
  memory_.check(command.to, data.size());
  context_.sequencer.submit(command.stream, data,
                            [to = command.to](DriverStream& stream, Bytes bytes) {
                              if (!bytes.empty()) stream.write(to, bytes);
                            });
}

}  // namespace ctxbroker::broker
