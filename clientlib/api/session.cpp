#include "clientlib/api/access.hpp"
#include "clientlib/core/base/nvidia.hpp"
#include "clientlib/core/stream.hpp"

namespace ctxbroker {

static_assert(static_cast<int>(Backend::kHost) == static_cast<int>(ipc::Backend::kHost));

std::string_view name_of(Backend backend) {
  return ipc::name_of(static_cast<ipc::Backend>(backend));
}

Backend parse_backend(std::string_view name) {
  return guarded([&] { return static_cast<Backend>(ipc::parse_backend(name)); });
}

std::vector<std::string> list_gpus() {
  return guarded([] { return core::visible_gpus(); });
}

Session::Session(const SessionOptions& options) {
  guarded([&] {
    std::optional<ipc::Backend> backend;
    if (options.backend) backend = static_cast<ipc::Backend>(*options.backend);
    const ipc::BrokerId id = core::choose_broker(backend, options.gpu, options.broker);
    const auto core =
        core::has_drop_in() ? core::process_session(id) : std::make_shared<core::Session>(id);
    const DeviceInfo info{.backend = static_cast<Backend>(core->id.backend()),
                          .name = core->device().name.get(),
                          .gpu = core->id.gpu(),
                          .compute_capability = core->device().compute_capability,
                          .multiprocessors = core->device().multiprocessors,
                          .broker_pid = core->channel.welcome().greeting.pid};
    state_ = std::make_shared<State>(
        State{core, info, Access::make_stream(std::make_shared<core::Stream>(core))});
  });
}

const DeviceInfo& Session::info() const noexcept { return state_->info; }
Stream& Session::stream() const noexcept { return state_->stream; }

MemoryInfo Session::memory() const {
  return guarded([&] {
    const auto reply = Access::core(*this)->channel.call(ipc::MemoryQuery{});
    return MemoryInfo{reply.free, reply.total, reply.session, reply.broker, reply.sessions};
  });
}

void Session::synchronize() const {
  guarded([&] { Access::core(*this)->progress.wait_for_all(); });
}

}  // namespace ctxbroker
