// The line between the supervisor and its worker.
#pragma once

#include <deque>
#include <functional>
#include <string>

#include "broker/loop.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

/// The worker finds its end of the line here.
inline constexpr int kIntercomFd = 3;

struct Memo {
  enum class Kind : std::uint32_t {
    // To the worker.
    kAdmit,  ///< `fd` is the socket of session `number`, with its Hello unread. kEnded follows.
    kEvict,  ///< End session `number`, and send its process the signal `value`.
    kCount,  ///< Answer with a kCensus of the same `number`.
    kStop,   ///< Tell the clients `text`, and exit.
    // To the supervisor.
    kReady,   ///< The device is named `text`, and has `value` bytes.
    kBegan,   ///< `fd` holds the ipc::Control of session `number`.
    kEnded,   ///< Session `number` is over, or was refused.
    kCensus,  ///< `fd` holds an ipc::Census, in `value` bytes.
    kFailed,  ///< The worker cannot start or go on. `value` is the ipc::Code, and `text` the cause.
  };

  Kind kind;
  std::uint64_t number = 0;
  std::uint64_t value = 0;
  std::string text;
  ipc::Fd fd;
};

/// Never blocks, and keeps the order. For the loop's thread.
class Intercom {
 public:
  /// `on_hang_up` comes once, after the last memo. Neither callback may destroy this.
  Intercom(Loop& loop, ipc::Socket socket, std::function<void(Memo)> on_memo,
           Loop::Callback on_hang_up);

  void send(Memo memo);
  /// Delivers the memos that have come.
  void receive();

 private:
  void flush();

  Loop& loop_;
  ipc::Socket socket_;
  std::function<void(Memo)> on_memo_;
  Loop::Callback on_hang_up_;
  std::deque<Memo> unsent_;
  Loop::Handle reading_;
  Loop::Handle retrying_;
};

/// For a worker that has no loop. Returns false if the line is full or closed.
bool send_now(const ipc::Socket& socket, const Memo& memo);

}  // namespace ctxbroker::broker
