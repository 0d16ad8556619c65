#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <ctxbroker/stream.hpp>
#include <ctxbroker/tensor.hpp>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace ctxbroker {

namespace core {
class Communicator;
}  // namespace core

/// NCCL's operations, with NCCL's numbers. Integers wrap, and their average rounds toward zero.
enum class ReduceOp : std::uint8_t { kSum, kProd, kMax, kMin, kAvg };

/// Brings the ranks of one communicator together. One process generates it and gives it to the
/// others, as bytes or as text. Each id serves once. The ranks may use any brokers on any
/// machines, as long as one of them runs on the machine that generated the id.
struct CTXBROKER_API CommunicatorId {
  std::array<std::byte, 128> bytes{};

  [[nodiscard]] static CommunicatorId generate();
  [[nodiscard]] static CommunicatorId parse(std::string_view text);
  [[nodiscard]] std::string to_string() const;
};

/// One rank of a group that runs collectives. Move-only.
///
/// All ranks must queue the same collectives in the same order. A call queues the operation on
/// `stream` and returns; the stream goes on when every rank's stream has reached it. Within a
/// broker, inputs are combined in rank order, so results repeat bit for bit, and 8- and 16-bit
/// floats are combined as float32 and rounded once. Input and output may be one tensor, or, for
/// all_gather and reduce_scatter, the small one may be this rank's slice of the large one.
///
/// An operation fails if the ranks disagree on it (kMismatch), or if a rank leaves without queuing
/// it (kPeerFailed). Then check() and waits on its stream throw, and the stream stays held until
/// this communicator is destroyed, so that nothing runs on data that was not reduced.
class CTXBROKER_API Communicator {
 public:
  static constexpr int kMaxRanks = 256;

  /// Joins as `rank` of `size`, and waits for the others. Throws kTimeout, naming those that did
  /// not come, or kMismatch for a rank that is taken or a size that differs.
  Communicator(const Session& session, const CommunicatorId& id, int rank, int size,
               std::chrono::milliseconds timeout = std::chrono::minutes(10));
  Communicator(Communicator&&) noexcept = default;
  Communicator& operator=(Communicator&&) noexcept = default;
  /// Leaves without waiting. The operations that this rank has queued still run.
  ~Communicator() = default;

  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  void all_reduce(const Tensor& input, const Tensor& output, ReduceOp op, Stream& stream);
  void all_reduce(const Tensor& tensor, ReduceOp op, Stream& stream) {
    all_reduce(tensor, tensor, op, stream);
  }
  /// Overwrites `tensor` with the root's.
  void broadcast(const Tensor& tensor, int root, Stream& stream);
  /// `output` is used on the root alone, and may be Tensor() elsewhere.
  void reduce(const Tensor& input, const Tensor& output, ReduceOp op, int root, Stream& stream);
  /// `output` has size() times the elements of `input`.
  void all_gather(const Tensor& input, const Tensor& output, Stream& stream);
  /// `input` has size() times the elements of `output`.
  void reduce_scatter(const Tensor& input, const Tensor& output, ReduceOp op, Stream& stream);
  /// Block j of rank i's `input` becomes block i of rank j's `output`. The two may not overlap.
  void all_to_all(const Tensor& input, const Tensor& output, Stream& stream);
  /// As all_gather(), but `output` is used on the root alone.
  void gather(const Tensor& input, const Tensor& output, int root, Stream& stream);
  /// Rank i gets block i of `input`, which is used on the root alone.
  void scatter(const Tensor& input, const Tensor& output, int root, Stream& stream);

  /// The n-th send to a peer pairs with that peer's n-th receive from this rank. Each holds its
  /// stream until the other is reached, so ranks that both send first need a group().
  void send(const Tensor& tensor, int peer, Stream& stream);
  void receive(const Tensor& tensor, int peer, Stream& stream);

  /// Queues at once all the operations that `body` calls on this thread. Each runs when its
  /// partners arrive, whatever their order. Their tensors must live until group() returns.
  /// If `body` throws, none is queued.
  static void group(const std::function<void()>& body);

  /// Returns when every rank's stream has reached its barrier. Not allowed in a group.
  void barrier(Stream& stream);

  /// Throws the error of the first operation that failed, if there is one.
  void check() const;

 private:
  std::shared_ptr<core::Communicator> communicator_;
};

}  // namespace ctxbroker
