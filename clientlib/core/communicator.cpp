#include "clientlib/core/communicator.hpp"

#include <map>
#include <utility>

#include "ipc/operation.hpp"

namespace ctxbroker::core {
namespace {

struct IdLayout {
  std::array<char, 8> magic = {'c', 't', 'x', 'b', 'c', 'o', 'm', '1'};
  ipc::Token token;
};

/// The kernels allow an element to be written only where it was read.
void check_overlap(const ipc::Operation& operation, const ipc::Footprint& sizes,
                   std::uint32_t rank) {
  const auto [input, output] = std::pair(operation.input, operation.output);
  const auto [input_bytes, output_bytes] = sizes;
  if (input_bytes == 0 || output_bytes == 0) return;
  if (input + input_bytes <= output || output + output_bytes <= input) return;
  const bool in_place = input_bytes < output_bytes   ? input == output + rank * input_bytes
                        : output_bytes < input_bytes ? output == input + rank * output_bytes
                                                     : input == output;
  if (!in_place) {
    throw Failure(Code::kInvalidValue, "the input and output of the ", ipc::describe(operation),
                  " overlap without being in place");
  }
}

}  // namespace

UniqueId generate_unique_id() {
  UniqueId id{};
  std::ranges::copy(ipc::bytes_of(IdLayout{.token = ipc::random_token()}), id.begin());
  return id;
}

ipc::Token token_of(const UniqueId& id) {
  Bytes bytes = id;
  const auto layout = ipc::take<IdLayout>(bytes);
  if (layout.magic != IdLayout().magic) {
    throw Failure(Code::kInvalidValue, "this is not a communicator id that ctxbroker generated");
  }
  return layout.token;
}

struct Communicator::Pending {
  std::shared_ptr<Communicator> communicator;
  ipc::Operation operation;
  std::shared_ptr<Stream> stream;
};

struct Communicator::Group {
  std::vector<Pending> operations;
  std::vector<std::size_t> begins;
};

Communicator::Communicator(SessionRef session, const UniqueId& id, std::uint32_t rank,
                           std::uint32_t size)
    : session_(std::move(session)), rank_(rank), size_(size) {
  session_->channel.call(ipc::CommJoin{id_, token_of(id), rank, size});
}

void Communicator::wait_for_ranks(std::chrono::milliseconds timeout) {
  Channel& channel = session_->channel;
  std::vector<std::byte> missing;
  const auto complete = [&] {
    return channel.call(ipc::CommStatus{id_}, {}, &missing).complete != 0;
  };
  if (channel.retry(complete, deadline_after(timeout))) return;
  throw Failure(Code::kTimeout, ipc::as_text(missing), " of ", size_, " did not join within ",
                std::chrono::duration<double>(timeout).count(),
                " s; every rank needs the same id and the same broker");
}

void Communicator::check_operation(const ipc::Operation& operation) const {
  const ipc::Footprint sizes = ipc::check_operation(operation, rank_, size_);
  session_->check_memory(operation.input, sizes.input_bytes, "the input");
  session_->check_memory(operation.output, sizes.output_bytes, "the output");
  check_overlap(operation, sizes, rank_);
}

void Communicator::enqueue(const ipc::Operation& operation, const std::shared_ptr<Stream>& stream) {
  session_->check_owns(stream->session(), "the stream");
  check_operation(operation);
  Pending pending{shared_from_this(), operation, stream};
  if (in_group()) {
    if (group().operations.size() >= ipc::kMaxGroupOperations) {
      throw Failure(Code::kLimit, "a group may have ", ipc::kMaxGroupOperations, " operations");
    }
    group().operations.push_back(std::move(pending));
  } else {
    post({&pending, 1});
  }
}

void Communicator::post(std::span<const Pending> operations) {
  for (const Pending& pending : operations) pending.stream->make_room();
  // The operations of each session go out in one piece.
  std::map<Session*, std::vector<const Pending*>> by_session;
  for (const Pending& pending : operations)
    by_session[&pending.stream->session()].push_back(&pending);
  for (const auto& [session, own] : by_session) {
    const Channel::Lock lock = session->channel.lock();
    for (const Pending* pending : own) {
      pending->stream->push(lock, ipc::CommPost{.comm = pending->communicator->id_,
                                                .operation = pending->operation,
                                                .more = pending != own.back() ? 1U : 0U});
    }
  }
}

Communicator::Group& Communicator::group() {
  thread_local Group own;
  return own;
}

bool Communicator::in_group() { return !group().begins.empty(); }

void Communicator::begin_group() { group().begins.push_back(group().operations.size()); }

void Communicator::end_group(bool keep) {
  if (!keep) group().operations.resize(group().begins.back());
  group().begins.pop_back();
  if (in_group()) return;
  const std::vector<Pending> operations = std::exchange(group().operations, {});
  // A buffer may have been freed since its operation was added.
  for (const Pending& pending : operations)
    pending.communicator->check_operation(pending.operation);
  post(operations);
}

}  // namespace ctxbroker::core
