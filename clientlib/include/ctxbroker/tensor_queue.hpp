#pragma once

#include <chrono>
#include <cstddef>
#include <ctxbroker/stream.hpp>
#include <ctxbroker/tensor.hpp>
#include <memory>
#include <optional>
#include <string_view>

namespace ctxbroker {

namespace core {
class Queue;
}  // namespace core

/// Passes tensors between the clients of one broker, with no copy, first in, first out. Any number
/// of processes may push and pop. Copies of this object share one opening of the queue.
///
/// A queue exists while some process has it open, and holds the tensors in it: a producer may drop
/// its tensor or die once push() has returned. A killed process never blocks the queue.
class CTXBROKER_API TensorQueue {
 public:
  static constexpr std::size_t kMaxCapacity = 65536;

  /// Opens the queue `name` (1 to 255 bytes), and makes it if it does not exist.
  /// `capacity` counts only then.
  TensorQueue(const Session& session, std::string_view name, std::size_t capacity = 64);

  /// Adds `tensor`, as it will be after the work queued so far on `stream`. Does not wait for that
  /// work, but waits while the queue is full.
  void push(const Tensor& tensor, Stream& stream);
  /// Returns false if the queue stayed full for `timeout`.
  [[nodiscard]] bool try_push(const Tensor& tensor, Stream& stream,
                              std::chrono::milliseconds timeout = {});

  /// Waits for a tensor and maps it. Later work on `stream` runs after the producer's.
  [[nodiscard]] Tensor pop(Stream& stream);
  /// Returns nothing if the queue stayed empty for `timeout`.
  [[nodiscard]] std::optional<Tensor> try_pop(Stream& stream,
                                              std::chrono::milliseconds timeout = {});

 private:
  std::shared_ptr<core::Queue> queue_;
};

}  // namespace ctxbroker
