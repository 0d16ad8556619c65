// The collectives that are benchmarked, and the results that they must give.
#pragma once

#include <array>
#include <cstddef>
#include <ctxbroker/ctxbroker.hpp>
#include <string_view>

namespace ctxbroker::bench {

enum class Operation { kAllReduce, kBroadcast, kReduce, kAllGather, kReduceScatter, kSendReceive };

inline constexpr std::array kOperations{Operation::kAllReduce,     Operation::kBroadcast,
                                        Operation::kReduce,        Operation::kAllGather,
                                        Operation::kReduceScatter, Operation::kSendReceive};

/// One operation on float32 at one size. Reductions are sums, the root is rank 0, and in
/// kSendReceive each rank sends to the next, around a ring.
class Case {
 public:
  /// `bytes` is the larger of a rank's input and output. It is rounded down to whole elements, and
  /// to an equal slice for each rank where the operation needs that.
  Case(Operation operation, int ranks, std::size_t bytes);

  [[nodiscard]] std::string_view name() const;
  [[nodiscard]] std::size_t bytes() const { return count_ * sizeof(float); }
  /// The size of the copy that reads and writes as many bytes in all as the operation must.
  [[nodiscard]] std::size_t copy_bytes() const;

  struct Tensors {
    Tensor input;
    Tensor output;
  };
  /// Allocates a rank's input, with values of its own, and an output with none that is right.
  [[nodiscard]] Tensors prepare(const Session& session, int rank) const;

  /// Queues this rank's part. The input stays as it is, so every repeat has the same result.
  void queue(Communicator& ranks, const Tensors& tensors, Stream& stream) const;

  /// Waits for the stream, and compares every element of this rank's output.
  [[nodiscard]] bool is_right(int rank, const Tensors& tensors, Stream& stream) const;

 private:
  [[nodiscard]] float expected(int rank, std::size_t index) const;
  [[nodiscard]] std::size_t slice() const { return count_ / ranks_; }

  Operation operation_;
  int ranks_;
  std::size_t count_;
};

}  // namespace ctxbroker::bench
