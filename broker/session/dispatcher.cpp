#include "broker/session/dispatcher.hpp"

namespace ctxbroker::broker {
namespace {

/// Calls the first of the services that serves this command.
template <class Command, class Service, class... Others>
auto route(const Command& command, Bytes tail, Service& service, Others&... others) {
  if constexpr (requires { service.serve(command, tail); }) {
    return service.serve(command, tail);
  } else if constexpr (requires { service.serve(command); }) {
    return service.serve(command);
  } else {
    return route(command, tail, others...);
  }
}

template <class Reply>
void send(ControlWriter& control_writer, const std::type_identity_t<Reply>& reply) {
  control_writer.reply(Code::kOk, ipc::bytes_of(reply));
}

template <class Reply>
void send(ControlWriter& control_writer, const WithTail<Reply>& reply) {
  control_writer.reply(Code::kOk, ipc::bytes_of(reply.head), reply.tail);
}

}  // namespace

template <class Command>
void Dispatcher::execute(Bytes bytes) {
  const auto command = ipc::take<Command>(bytes);
  const auto serve = [&] {
    return route(command, bytes, work_, graphs_, streams_, memory_, virtual_memory_, blobs_,
                 context_limits_, usage_notes_, modules_, queues_, collectives_);
  };
  if constexpr (ipc::Call<Command>) {
    context_.sequencer
        .flush_launches_older_than();  // The call may wait for running kernels, and they for these.
    context_.client.activity.note_call(true);
    try {
      send<typename Command::Reply>(*context_.control_writer, serve());
    } catch (...) {
      const Failure failure = Failure::current();
      if (ipc::is_device_fault(failure.code()) || failure.code() == Code::kProtocol) throw;
      context_.control_writer->reply(failure.code(), ipc::text_bytes(failure.what()));
    }
    context_.client.activity.note_call(false);
  } else {
    serve();
  }
}

void Dispatcher::execute(const ipc::Record& record) {
  switch (static_cast<ipc::Opcode>(record.opcode)) {
#define CTXBROKER_CASE(Name) \
  case ipc::Opcode::k##Name: \
    return execute<ipc::Name>(record.bytes);
    CTXBROKER_COMMANDS(CTXBROKER_CASE)
#undef CTXBROKER_CASE
  }
  throw Failure(Code::kProtocol, "there is no command ", record.opcode);
}

void Dispatcher::depart() {
  streams_.depart();
  queues_.close_all();
  collectives_.depart_from_all();
}

}  // namespace ctxbroker::broker
