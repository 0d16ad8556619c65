#pragma once

#include <gtest/gtest.h>

#include "ipc/control.hpp"
#include "ipc/protocol.hpp"
#include "tests/support/process.hpp"

namespace ctxbroker::test {

/// Writes commands straight into the ring of a session on a PausedDriver. It starts with one stream
/// and one kernel, named "spin".
class RingClient {
 public:
  explicit RingClient(ipc::Control& control) : control_(control) {
    constexpr std::string_view kImage(".version 8.0\0", 13);
    send(ipc::StreamOpen{0, 0});
    send(ipc::BlobWrite{0}, ipc::text_bytes(kImage));
    send(ipc::ModuleLoad{1});
    send(ipc::FunctionGet{1, 2}, ipc::text_bytes("spin"));
  }

  void launch() { send(ipc::Launch{2, {{1, 1, 1}, {1, 1, 1}}, 0}); }
  /// Puts an event behind the launches so far, so that the broker can see them finish.
  void record() { send(ipc::EventRecord{3, 0, 0}); }
  /// The position up to which the broker has said that the stream has finished.
  [[nodiscard]] std::uint64_t completed() const { return control_.streams[0].completed; }

  /// Waits for the reply, if the command has one.
  template <class Command>
  void send(const Command& command, ipc::Bytes tail = {}) {
    ring_.push(static_cast<std::uint32_t>(ipc::opcode_of(command)), ipc::bytes_of(command), tail);
    control_.broker_bell.ring();
    if constexpr (ipc::Call<Command>) {
      ++calls_;
      ASSERT_TRUE(eventually([&] { return control_.replies == calls_; }));
      ASSERT_EQ(control_.reply_code, ipc::Code::kOk);
    }
  }

 private:
  ipc::Control& control_;
  ipc::RingWriter ring_{control_.ring};
  std::uint64_t calls_ = 0;
};

}  // namespace ctxbroker::test
