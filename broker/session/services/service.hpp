// A service carries out one family of a session's commands, on the session's thread.
//
// A service has a `serve(command)` for each command of its family. For a command with a tail,
// `serve` has a second parameter, the tail's Bytes. `serve` returns the command's Reply, if the
// command has one, or a WithTail of the Reply.
#pragma once

#include <memory>
#include <vector>

#include "broker/session/client_info.hpp"
#include "broker/session/control_writer.hpp"
#include "broker/session/object_table.hpp"
#include "broker/session/worker_state.hpp"
#include "broker/streams/stream_sequencer.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

struct SessionContext {
  WorkerState& worker;
  StreamSequencer& sequencer;
  std::shared_ptr<ControlWriter> control_writer;
  const ipc::Socket& socket;
  ClientInfo& client;
};

template <class Reply>
struct WithTail {
  Reply head;
  std::vector<std::byte> tail;
};

}  // namespace ctxbroker::broker
