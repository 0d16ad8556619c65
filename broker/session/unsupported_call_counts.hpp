#pragma once

#include <mutex>
#include <string_view>

#include "ipc/admin.hpp"

namespace ctxbroker::broker {

/// Counts the calls that the clients' drop-ins have refused, by name. Thread-safe.
class UnsupportedCallCounts {
 public:
  using Table = decltype(ipc::WorkerReport::refusals);

  void add(std::string_view call, std::uint64_t count) {
    ipc::WorkerReport::Refusal wanted;
    wanted.call.set(call);
    const std::lock_guard lock(mutex_);
    auto* const entry = std::find_if(table_.begin(), table_.end() - 1, [&](const auto& known) {
      return known.call.empty() || known.call.characters == wanted.call.characters;
    });
    entry->call.set(entry == &table_.back() ? "other calls" : call);
    entry->count += count;
  }

  [[nodiscard]] Table table() const {
    const std::lock_guard lock(mutex_);
    return table_;
  }

 private:
  mutable std::mutex mutex_;
  Table table_{};
};

}  // namespace ctxbroker::broker
