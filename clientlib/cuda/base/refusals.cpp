#include "clientlib/cuda/base/refusals.hpp"

#include <map>
#include <utility>

#include "clientlib/cuda/base/common.hpp"
#include "clientlib/cuda/base/process_state.hpp"

namespace ctxbroker::cuda {
namespace {

struct Unsent {
  std::mutex mutex;
  std::map<std::string, std::uint64_t> counts;
  core::Session* session = nullptr;
};

void send(Unsent& unsent, std::unique_lock<std::mutex> lock) {
  core::Session* const session = unsent.session;
  if (session == nullptr) return;
  const auto counts = std::exchange(unsent.counts, {});
  lock.unlock();
  session->channel.quietly([&] {
    for (const auto& [name, count] : counts)
      session->channel.post(ipc::NoteRefusal{count}, ipc::text_bytes(name));
  });
}

}  // namespace

void report_refusal(std::string_view name) {
  constexpr std::size_t kMaxNameBytes = 120;
  say_once(ipc::text(ipc::printable(name), " is not supported"));
  if (forked_after_start()) return;
  auto& unsent = forever<Unsent>();
  std::unique_lock lock(unsent.mutex);
  ++unsent.counts[std::string(name.substr(0, kMaxNameBytes))];
  send(unsent, std::move(lock));
}

void send_refusals_to(core::Session& session) {
  auto& unsent = forever<Unsent>();
  std::unique_lock lock(unsent.mutex);
  if (unsent.session == nullptr) unsent.session = &session;
  send(unsent, std::move(lock));
}

void refuse(std::string_view what) {
  report_refusal(what);
  throw Failure(Code::kNotSupported, what, " is not supported");
}

}  // namespace ctxbroker::cuda
