#include "clientlib/cuda/refusals.hpp"

#include <map>
#include <utility>

#include "clientlib/cuda/common.hpp"

namespace ctxbroker::cuda {
namespace {

struct Untold {
  std::mutex mutex;
  std::map<std::string, std::uint64_t> counts;
};

}  // namespace

void count_refusal(std::string_view call) {
  constexpr std::size_t kMaxNameBytes = 120;
  auto& untold = forever<Untold>();
  const std::lock_guard lock(untold.mutex);
  ++untold.counts[std::string(call.substr(0, kMaxNameBytes))];
}

void pass_on_refusals(core::Session& session) {
  auto& untold = forever<Untold>();
  std::unique_lock lock(untold.mutex);
  const auto counts = std::exchange(untold.counts, {});
  lock.unlock();
  session.channel.quietly([&] {
    for (const auto& [name, count] : counts) {
      session.channel.post(ipc::NoteRefusal{count}, ipc::text_bytes(name));
    }
  });
}

}  // namespace ctxbroker::cuda
