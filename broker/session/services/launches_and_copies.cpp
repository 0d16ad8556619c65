#include "broker/session/services/launches_and_copies.hpp"

namespace ctxbroker::broker {
namespace {

using Family = WorkKind::Family;

/// The ranges stand for the kinds of memory, between which the speed of a copy differs most.
WorkKind copy_kind(Address to, Address from, std::uint64_t size) {
  constexpr int kRangeBits = 36;
  return WorkKind(Family::kCopy, util::combine(to >> kRangeBits, from >> kRangeBits), size);
}

}  // namespace

void LaunchAndCopyService::serve(const ipc::Copy& command) {
  memory_.check(command.to, command.size);
  memory_.check(command.from, command.size);
  context_.sequencer.submit(command.stream, copy_kind(command.to, command.from, command.size), {},
                            [command](DriverStream& stream, Bytes) {
                              if (command.size > 0)
                                stream.copy(command.to, command.from, command.size);
                            });
}

void LaunchAndCopyService::serve(const ipc::CopyBox& command) {
  const ipc::Box& box = command.box;
  const std::uint64_t size = ipc::extent_bytes(box, box.to);
  memory_.check(box.to.address, size);
  memory_.check(box.from.address, ipc::extent_bytes(box, box.from));
  context_.sequencer.submit(command.stream, copy_kind(box.to.address, box.from.address, size), {},
                            [box, size](DriverStream& stream, Bytes) {
                              if (size > 0) stream.copy(box);
                            });
}

void LaunchAndCopyService::serve(const ipc::Fill& command) {
  const std::uint64_t size = ipc::extent_bytes(command);
  memory_.check(command.to, size);
  context_.sequencer.submit(command.stream, WorkKind(Family::kFill, 0, size), {},
                            [command, size](DriverStream& stream, Bytes) {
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
  const auto& [x, y, z] = command.shape.grid;
  const WorkKind kind(Family::kLaunch, command.function, std::uint64_t{x} * y * z, 1);
  context_.sequencer.submit(command.stream, kind, parameters, launch);
}

void LaunchAndCopyService::serve(const ipc::Write& command, Bytes data) {
  memory_.check(command.to, data.size());
  context_.sequencer.submit(command.stream, WorkKind(Family::kCopy), data,
                            [to = command.to](DriverStream& stream, Bytes bytes) {
                              if (!bytes.empty()) stream.write(to, bytes);
                            });
}

}  // namespace ctxbroker::broker
