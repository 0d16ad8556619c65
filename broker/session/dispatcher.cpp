#include "broker/session/dispatcher.hpp"

#include <utility>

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

template <class Command, class... Listed>
constexpr bool kIsOneOf = (std::is_same_v<Command, Listed> || ...);

template <class Command>
constexpr bool kShares =
    kIsOneOf<Command, ipc::Export, ipc::Import, ipc::ExportToCuda, ipc::ImportFromCuda,
             ipc::PagesExport, ipc::PagesImport, ipc::EventShare, ipc::QueueOpen, ipc::CommJoin>;

}  // namespace

template <class Reply>
void Dispatcher::send(const std::type_identity_t<Reply>& reply) {
  context_.control_writer->reply(Code::kOk, ipc::bytes_of(reply));
}

template <class Reply>
void Dispatcher::send(const WithTail<Reply>& reply) {
  context_.control_writer->reply(Code::kOk, ipc::bytes_of(reply.head), reply.tail);
}

template <class Reply, class Result>
void Dispatcher::send(Later<Result> later) {
  if (!later.work) return send<Reply>(later.finish());
  background_.emplace(context_.worker.driver, context_.client, std::move(later.work));
  finish_ = [this, finish = std::move(later.finish)] {
    answer<Reply>([&] {
      const Lease join = make_lease([this] { background_.reset(); });
      background_->check();
      return finish();
    });
  };
}

template <class Reply, class Produce>
void Dispatcher::answer(const Produce& produce) {
  try {
    send<Reply>(produce());
  } catch (...) {
    const Failure failure = Failure::current();
    if (ipc::is_device_fault(failure.code()) || failure.code() == Code::kProtocol) throw;
    context_.control_writer->reply(failure.code(), ipc::text_bytes(failure.what()));
  }
  if (!in_call()) context_.client.activity.note_call(false);
}

void Dispatcher::finish_call() {
  if (in_call() && background_->ended()) std::exchange(finish_, nullptr)();
}

template <class Command>
void Dispatcher::execute(Bytes bytes) {
  const auto command = ipc::take<Command>(bytes);
  const auto serve = [&] {
    return route(command, bytes, work_, graphs_, streams_, memory_, virtual_memory_, blobs_,
                 context_limits_, usage_notes_, modules_, queues_, collectives_);
  };
  if constexpr (ipc::Call<Command>) {
    if (in_call()) throw Failure(Code::kProtocol, "a call came before the last one's reply");
    if (kShares<Command>) context_.client.has_shared = true;
    // The call may wait for running kernels, and they for these.
    context_.sequencer.flush_launches_older_than();
    context_.client.activity.note_call(true);
    answer<typename Command::Reply>(serve);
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
  if (in_call()) background_->cancel();
  streams_.depart();
  queues_.close_all();
  collectives_.depart_from_all();
}

}  // namespace ctxbroker::broker
