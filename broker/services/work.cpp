#include "broker/services/work.hpp"

#include <bit>

#include "ipc/address_space.hpp"

namespace ctxbroker::broker {

void WorkService::serve(const ipc::Copy& command) {
  memory_.check(command.to, command.size);
  memory_.check(command.from, command.size);
  scheduler_.submit(command.stream, {}, [command](DriverStream& stream, Bytes) {
    if (command.size > 0) stream.copy(command.to, command.from, command.size);
  });
}

void WorkService::serve(const ipc::Write& command, Bytes data) {
  memory_.check(command.to, data.size());
  scheduler_.submit(command.stream, data, [to = command.to](DriverStream& stream, Bytes bytes) {
    if (!bytes.empty()) stream.write(to, bytes);
  });
}

void WorkService::serve(const ipc::Fill& command) {
  if (!std::has_single_bit(command.width) || command.width > 8 || command.to % command.width != 0 ||
      command.count > ipc::kMaxRangeBytes) {
    throw Failure(Code::kInvalidValue, "a fill has a bad width, address or count");
  }
  memory_.check(command.to, command.count * command.width);
  const kernels::Fill fill{command.to, command.count, command.value, command.width};
  scheduler_.submit(command.stream, {}, [fill](DriverStream& stream, Bytes) {
    if (fill.count > 0) stream.fill(fill);
  });
}

void WorkService::serve(const ipc::Launch& command, Bytes parameters) {
  const ModuleService::Function& function = modules_.function(command.function);
  if (parameters.size() != function.parameter_bytes) {
    throw Failure(Code::kProtocol, "a launch has parameters of the wrong size");
  }
  scheduler_.submit(command.stream, parameters,
                    [code = function.code, shape = command.shape](
                        DriverStream& stream, Bytes bytes) { stream.launch(*code, shape, bytes); });
}

}  // namespace ctxbroker::broker
