#include "broker/base/loop.hpp"

#include <uv.h>

#include <utility>

#include "ipc/base/failure.hpp"

namespace ctxbroker::broker {
namespace {

void check(int status) {
  if (status < 0) throw ipc::Failure::system("set up the event loop", -status);
}

/// libuv frees a handle only on a later turn of the loop, so the callback outlives its owner.
template <class Native>
struct Slot {
  Native native{};
  Loop::Callback callback;

  template <class... Ignored>
  static void fire(Native* fired, Ignored... /*ignored*/) {
    static_cast<Slot*>(fired->data)->callback();
  }
};

/// `initialize` gets the new libuv handle. The result points to it.
template <class Native, class Initialize>
std::shared_ptr<Native> make_handle(Loop::Callback&& callback, const Initialize& initialize) {
  auto slot = std::make_unique<Slot<Native>>();
  slot->callback = std::move(callback);
  check(initialize(&slot->native));
  slot->native.data = slot.get();
  return {&slot.release()->native, [](Native* native) {
            uv_close(reinterpret_cast<uv_handle_t*>(native),
                     [](uv_handle_t* closed) { delete static_cast<Slot<Native>*>(closed->data); });
          }};
}

}  // namespace

Loop::Loop() : loop_(std::make_unique<uv_loop_t>()) {
  check(uv_loop_init(loop_.get()));
  const auto run_posted = [this] {
    std::unique_lock lock(mutex_);
    const std::vector<Callback> posted = std::exchange(posted_, {});
    lock.unlock();
    for (const Callback& callback : posted) callback();
  };
  wake_ = make_handle<uv_async_t>(run_posted, [&](uv_async_t* native) {
    return uv_async_init(loop_.get(), native, Slot<uv_async_t>::fire);
  });
}

Loop::~Loop() {
  wake_.reset();
  while (uv_loop_close(loop_.get()) == UV_EBUSY) uv_run(loop_.get(), UV_RUN_NOWAIT);
}

void Loop::run() { uv_run(loop_.get(), UV_RUN_DEFAULT); }
void Loop::stop() { uv_stop(loop_.get()); }

Loop::Handle Loop::on_poll(int fd, int events, Callback callback) {
  auto handle = make_handle<uv_poll_t>(std::move(callback), [&](uv_poll_t* native) {
    return uv_poll_init(loop_.get(), native, fd);
  });
  check(uv_poll_start(handle.get(), events, Slot<uv_poll_t>::fire));
  return handle;
}

Loop::Handle Loop::on_readable(int fd, Callback callback) {
  return on_poll(fd, UV_READABLE, std::move(callback));
}

Loop::Handle Loop::on_readable_or_writable(int fd, Callback callback) {
  return on_poll(fd, UV_READABLE | UV_WRITABLE, std::move(callback));
}

Loop::Handle Loop::on_writable(int fd, Callback callback) {
  return on_poll(fd, UV_WRITABLE, std::move(callback));
}

Loop::Handle Loop::on_hang_up(int fd, Callback callback) {
  return on_poll(fd, UV_DISCONNECT, std::move(callback));
}

Loop::Handle Loop::on_signal(int number, Callback callback) {
  auto handle = make_handle<uv_signal_t>(std::move(callback), [&](uv_signal_t* native) {
    return uv_signal_init(loop_.get(), native);
  });
  check(uv_signal_start(handle.get(), Slot<uv_signal_t>::fire, number));
  return handle;
}

Loop::Handle Loop::after(std::chrono::milliseconds delay, Callback callback) {
  auto handle = make_handle<uv_timer_t>(
      std::move(callback), [&](uv_timer_t* native) { return uv_timer_init(loop_.get(), native); });
  uv_update_time(loop_.get());
  check(uv_timer_start(handle.get(), Slot<uv_timer_t>::fire, delay.count(), 0));
  return handle;
}

void Loop::post(Callback callback) {
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(callback));
  uv_async_send(static_cast<uv_async_t*>(wake_.get()));
}

}  // namespace ctxbroker::broker
