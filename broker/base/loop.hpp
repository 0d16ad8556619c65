// Thin owners of libuv's loop and handles. All but Loop::post() is for the loop's thread.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "broker/base/time_source.hpp"

struct uv_loop_s;  // NOLINT(readability-identifier-naming)

namespace ctxbroker::broker {

/// No handle may outlive its loop.
class Loop : public Timers {
 public:
  Loop();
  Loop(const Loop&) = delete;
  ~Loop() override;

  /// Runs callbacks until stop().
  void run();
  void stop();

  /// Destroy the handle before closing `fd`.
  [[nodiscard]] Handle on_readable(int fd, Callback callback);
  [[nodiscard]] Handle on_readable_or_writable(int fd, Callback callback);
  [[nodiscard]] Handle on_writable(int fd, Callback callback);
  [[nodiscard]] Handle on_hang_up(int fd, Callback callback);
  [[nodiscard]] Handle on_signal(int number, Callback callback);
  [[nodiscard]] Handle after(std::chrono::milliseconds delay, Callback callback) override;

  /// Any thread may call this.
  void post(Callback callback);

 private:
  [[nodiscard]] Handle on_poll(int fd, int events, Callback callback);

  std::unique_ptr<uv_loop_s> loop_;
  Handle wake_;
  std::mutex mutex_;
  std::vector<Callback> posted_;
};

}  // namespace ctxbroker::broker
