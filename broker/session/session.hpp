#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>

#include "broker/session/client_info.hpp"
#include "broker/session/wait_policy.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

class Dispatcher;

/// The thread that serves one client, from its first command until its last work has finished.
class Session {
 public:
  /// Called once, on the session's thread, as that thread's last act. After a device fault nothing
  /// has been freed, the client has not been told, and the thread cannot be joined.
  using OnEnd = std::function<void(const FailureRef& device_fault)>;

  /// `socket` and `client` must outlive the session.
  Session(WorkerState& worker, const ipc::Socket& socket, ClientInfo& client, OnEnd on_end);
  /// Joins the thread.
  ~Session() { thread_.join(); }

  /// The client is gone. Its queued work still runs, unless the client died and shared nothing.
  void close();
  /// Tells the client why its session is over, and takes no more of its commands.
  void stop(const Failure& reason);

 private:
  enum class State { kOpen, kClosed, kStopped };

  void run();
  void serve(Dispatcher& dispatcher, StreamSequencer& sequencer);
  void idle(StreamSequencer& sequencer);
  void wind_down(Dispatcher& dispatcher, StreamSequencer& sequencer, FailureRef failure);
  /// Handles the current exception. Never returns after a device fault.
  FailureRef note_failure();
  void change_state(State state);
  [[nodiscard]] std::unique_ptr<DriverStream> create_stream(int priority);

  WorkerState& worker_;
  const ipc::Socket& socket_;
  ClientInfo& client_;
  OnEnd on_end_;
  std::shared_ptr<ControlWriter> control_writer_;
  ipc::RingReader ring_;
  std::atomic<State> state_ = State::kOpen;
  WaitPolicy wait_policy_{worker_.session_counts, control_writer_->control(), worker_.time};
  ipc::Clock::time_point surveyed_ = worker_.time.now();
  bool lacks_stream_ = false;  // Whether create_stream() last found no room.
  std::thread thread_;
};

}  // namespace ctxbroker::broker
