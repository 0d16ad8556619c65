#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "broker/lane.hpp"
#include "broker/mark.hpp"

namespace ctxbroker::broker {

/// Names a meeting within its communicator, on every broker. Sequences count from 1.
struct MeetingKey {
  static constexpr std::uint32_t kAll = ~0U;

  std::uint32_t source = kAll, destination = kAll;  ///< kAll for a collective.
  std::uint64_t sequence = 0;

  [[nodiscard]] bool is_collective() const { return source == kAll; }
  [[nodiscard]] bool involves(std::uint32_t rank) const {
    return is_collective() || source == rank || destination == rank;
  }
  /// Such as "collective 812 failed: <cause>".
  [[nodiscard]] FailureRef failure(Code code, const std::string& cause) const;
  auto operator<=>(const MeetingKey&) const = default;  // NOLINT(modernize-use-nullptr)
};

/// Says what two ranks queued.
[[nodiscard]] std::string disagreement(std::uint32_t first_rank, const ipc::Operation& first,
                                       std::uint32_t second_rank, const ipc::Operation& second);

/// One collective of all ranks, or one send with its receive, as far as this broker has them.
struct Meeting {
  struct Part {
    std::uint32_t rank;
    ipc::Operation operation;
    MarkRef done;      ///< Null until the rank has posted.
    EventRef arrival;  ///< The rank's earlier work, if there is any.
    bool arrived = false;
  };

  /// In rank order, or the sender and then the receiver.
  std::vector<Part> parts;
  const Part* first_posted = nullptr;
  std::size_t arrived = 0;
  bool offered = false;  ///< To the other brokers. From then on only they can end it.
  FailureRef failure;

  /// Such as "all-reduce 812: rank 3 has not arrived". Empty unless `rank` has, and still waits.
  [[nodiscard]] std::string describe_wait(const MeetingKey& key, std::uint32_t rank) const;

  /// Once all have arrived: issues the operation on `lane`, after every rank's earlier work.
  /// Returns the event at its end.
  [[nodiscard]] EventRef issue(Lane& lane) const;
};

}  // namespace ctxbroker::broker
