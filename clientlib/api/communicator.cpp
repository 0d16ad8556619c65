#include "clientlib/core/communicator.hpp"

#include <charconv>

#include "clientlib/api/access.hpp"
#include "util/hex.hpp"

namespace ctxbroker {
namespace {

using Kind = ipc::OperationKind;
using CoreRef = std::shared_ptr<core::Communicator>;

static_assert(Communicator::kMaxRanks == ipc::kMaxRanks);

/// An operation on blocks like `block`, which it reads or writes in place.
ipc::Operation on(const Tensor& block, Kind kind, ReduceOp op = {}, int peer = 0) {
  return {.input = core::address_of(block.data()),
          .output = core::address_of(block.data()),
          .count = block.count(),
          .peer = static_cast<std::uint32_t>(peer),
          .kind = kind,
          .element = static_cast<std::uint8_t>(block.dtype()),
          .fold = static_cast<std::uint8_t>(op)};
}

/// The address of `tensor`, once it is known to hold `blocks` blocks like `block`.
core::Address checked(const Tensor& tensor, std::string_view what, const Tensor& block,
                      int blocks = 1) {
  const std::size_t count = block.count() * static_cast<std::size_t>(blocks);
  if (tensor.dtype() != block.dtype() || tensor.count() != count) {
    throw Failure(Code::kInvalidValue, "the ", what, " must have ", count, " elements of ",
                  name_of(block.dtype()), ", not ", tensor.count(), " of ",
                  name_of(tensor.dtype()));
  }
  return core::address_of(tensor.data());
}

template <class Make>
void enqueue(const CoreRef& communicator, Stream& stream, const Make& make) {
  guarded([&] { live(communicator, "Communicator")->enqueue(make(), Access::core(stream)); });
}

}  // namespace

CommunicatorId CommunicatorId::generate() {
  return guarded([] { return CommunicatorId{core::generate_unique_id()}; });
}

std::string CommunicatorId::to_string() const { return util::to_hex(bytes); }

CommunicatorId CommunicatorId::parse(std::string_view text) {
  return guarded([&] {
    CommunicatorId id;
    bool valid = text.size() == 2 * id.bytes.size();
    for (std::size_t i = 0; valid && i < id.bytes.size(); ++i) {
      std::uint8_t value = 0;
      const char* const digits = &text[2 * i];
      valid = std::from_chars(digits, digits + 2, value, 16).ptr == digits + 2;
      id.bytes[i] = std::byte{value};
    }
    if (!valid) {
      throw Failure(Code::kInvalidValue, "'", ipc::printable(text, 40),
                    "' is not a communicator id; use the text from to_string()");
    }
    std::ignore = core::unpack_id(id.bytes);
    return id;
  });
}

Communicator::Communicator(const Session& session, const CommunicatorId& id, int rank, int size,
                           std::chrono::milliseconds timeout) {
  guarded([&] {
    if (size > kMaxRanks) {
      throw Failure(Code::kInvalidValue, "a communicator cannot have ", size, " ranks; use 1 to ",
                    kMaxRanks);
    }
    communicator_ =
        std::make_shared<core::Communicator>(Access::core(session), id.bytes, rank, size);
    communicator_->wait_for_ranks(timeout, core::deadline_after(timeout));
  });
}

int Communicator::rank() const {
  return guarded([&] { return static_cast<int>(live(communicator_, "Communicator")->rank()); });
}

int Communicator::size() const {
  return guarded([&] { return static_cast<int>(live(communicator_, "Communicator")->size()); });
}

void Communicator::all_reduce(const Tensor& input, const Tensor& output, ReduceOp op,
                              Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(input, Kind::kAllReduce, op);
    operation.output = checked(output, "output", input);
    return operation;
  });
}

void Communicator::broadcast(const Tensor& tensor, int root, Stream& stream) {
  enqueue(communicator_, stream, [&] { return on(tensor, Kind::kBroadcast, {}, root); });
}

void Communicator::reduce(const Tensor& input, const Tensor& output, ReduceOp op, int root,
                          Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(input, Kind::kReduce, op, root);
    if (root == rank()) operation.output = checked(output, "output", input);
    return operation;
  });
}

void Communicator::all_gather(const Tensor& input, const Tensor& output, Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(input, Kind::kAllGather);
    operation.output = checked(output, "output", input, size());
    return operation;
  });
}

void Communicator::reduce_scatter(const Tensor& input, const Tensor& output, ReduceOp op,
                                  Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(output, Kind::kReduceScatter, op);
    operation.input = checked(input, "input", output, size());
    return operation;
  });
}

void Communicator::all_to_all(const Tensor& input, const Tensor& output, Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(input, Kind::kAllToAll);
    operation.output = checked(output, "output", input);
    if (operation.count % communicator_->size() != 0) {
      throw Failure(Code::kInvalidValue, operation.count, " elements do not divide among ", size(),
                    " ranks");
    }
    operation.count /= communicator_->size();
    return operation;
  });
}

void Communicator::gather(const Tensor& input, const Tensor& output, int root, Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(input, Kind::kGather, {}, root);
    if (root == rank()) operation.output = checked(output, "output", input, size());
    return operation;
  });
}

void Communicator::scatter(const Tensor& input, const Tensor& output, int root, Stream& stream) {
  enqueue(communicator_, stream, [&] {
    ipc::Operation operation = on(output, Kind::kScatter, {}, root);
    if (root == rank()) operation.input = checked(input, "input", output, size());
    return operation;
  });
}

void Communicator::send(const Tensor& tensor, int peer, Stream& stream) {
  enqueue(communicator_, stream, [&] { return on(tensor, Kind::kSend, {}, peer); });
}

void Communicator::receive(const Tensor& tensor, int peer, Stream& stream) {
  enqueue(communicator_, stream, [&] { return on(tensor, Kind::kReceive, {}, peer); });
}

void Communicator::group(const std::function<void()>& body) {
  core::Communicator::begin_group();
  try {
    body();
  } catch (...) {
    core::Communicator::end_group(false);
    throw;
  }
  guarded([] { core::Communicator::end_group(true); });
}

void Communicator::barrier(Stream& stream) {
  if (core::Communicator::in_group()) {
    throw Error(ErrorCode::kInvalidArgument, "a barrier waits, so it cannot be part of a group");
  }
  enqueue(communicator_, stream, [] { return on({}, Kind::kBarrier); });
  stream.synchronize();
}

void Communicator::check() const {
  guarded([&] { live(communicator_, "Communicator")->check(); });
}

}  // namespace ctxbroker
