// Commands that the client library never sends end their own session, and nothing else.
#include "ipc/protocol.hpp"

#include <random>

#include "ipc/control.hpp"
#include "ipc/folder.hpp"
#include "ipc/handshake.hpp"
#include "ipc/segment.hpp"
#include "ipc/socket.hpp"
#include "tests/support/sandbox.hpp"

namespace ctxbroker::test {
namespace {

using ipc::Code;

class RawClient {
 public:
  RawClient() { send(ipc::StreamOpen{0, 0}); }

  void send_bytes(std::uint32_t opcode, ipc::Bytes bytes) {
    ASSERT_TRUE(ring_.has_room(bytes.size()));
    ring_.push(opcode, bytes, {});
    control_.broker_bell.ring();
  }

  template <class Command>
  void send(const Command& command) {
    send_bytes(static_cast<std::uint32_t>(opcode_of(command)), ipc::bytes_of(command));
  }

  [[nodiscard]] Code failure() const {
    EXPECT_TRUE(eventually([&] { return control_.failure != Code::kOk; }));
    return control_.failure;
  }

  [[nodiscard]] Code first_reply() const {
    EXPECT_TRUE(eventually([&] { return control_.replies > 0; }));
    return control_.reply_code;
  }

 private:
  [[nodiscard]] ipc::Fd greet() const {
    socket_.send(ipc::bytes_of(ipc::Hello{{ipc::own_greeting(getpid())}}));
    return socket_.receive(kPatience).value().fd;
  }

  ipc::Socket socket_ =
      ipc::Socket::connect(ipc::Folder().short_path("host-0.default.sock")).value();
  ipc::Segment segment_{greet(), sizeof(ipc::Control)};
  ipc::Control& control_ = *static_cast<ipc::Control*>(segment_.data());
  ipc::RingWriter ring_{control_.ring};
};

class BadCommands : public Sandbox {
 protected:
  BadCommands() {
    bystander_.stream().fill(buffer_, 7);
    bystander_.synchronize();
  }

  void TearDown() override {
    EXPECT_TRUE(eventually([&] { return bystander_.memory().sessions == 1; }));
    EXPECT_EQ(bystander_.memory().broker, bystander_.memory().session);
    EXPECT_THAT(bystander_.stream().download<int>(buffer_), testing::Each(7));
  }

  template <class Command>
  static Code failure_after(const Command& command) {
    RawClient client;
    client.send(command);
    return client.failure();
  }

  Session bystander_{{.backend = Backend::kHost}};
  Buffer buffer_{bystander_, 4096};
  ipc::Address foreign_ = reinterpret_cast<ipc::Address>(buffer_.data());
};

TEST_F(BadCommands, CannotNameAnotherSessionsMemory) {
  EXPECT_EQ(failure_after(ipc::Fill{foreign_, 16, 0, 4}), Code::kInvalidValue);
  EXPECT_EQ(failure_after(ipc::Copy{foreign_, foreign_ + 1, 16}), Code::kInvalidValue);
  EXPECT_EQ(failure_after(ipc::Free{foreign_}), Code::kProtocol);
  RawClient exporter;
  exporter.send(ipc::Export{foreign_});
  EXPECT_EQ(exporter.first_reply(), Code::kInvalidValue);
  RawClient squatter;
  squatter.send(ipc::RangeAdd{foreign_, 2 << 20});
  EXPECT_EQ(squatter.first_reply(), Code::kAddressTaken);
}

TEST_F(BadCommands, CannotNameWhatWasNeverMade) {
  EXPECT_EQ(failure_after(ipc::Launch{1}), Code::kProtocol);
  EXPECT_EQ(failure_after(ipc::EventWait{1}), Code::kProtocol);
  EXPECT_EQ(failure_after(ipc::StreamClose{1}), Code::kProtocol);
  EXPECT_EQ(failure_after(ipc::StreamOpen{ipc::kMaxStreams}), Code::kProtocol);
  EXPECT_EQ(failure_after(ipc::Watch{1, 0}), Code::kProtocol);
  EXPECT_EQ(failure_after(ipc::CommPost{1}), Code::kProtocol);
  EXPECT_EQ(failure_after(ipc::PinnedMap{2 << 20, 2 << 20}), Code::kProtocol);
}

TEST_F(BadCommands, AtRandomHarmNobodyElse) {
  std::mt19937_64 random(5);
  for (int round = 0; round < 300; ++round) {
    RawClient client;
    client.send(ipc::CommJoin{1, {random(), 0}, 0, 1});
    client.send(ipc::EventRecord{1});
    for (int i = 0; i < 8; ++i) {
      std::vector<std::uint64_t> words(random() % 8 == 0 ? random() % 4 : 32);
      for (std::uint64_t& word : words) {
        word = std::array<std::uint64_t, 8>{0, 0, 0, 1, 1, foreign_, ~0ULL, random()}[random() % 8];
      }
      client.send_bytes(random() % 64, std::as_bytes(std::span(words)));
    }
    client.send_bytes(~0U, {});
    ASSERT_NE(client.failure(), Code::kBrokerGone);
  }
}

}  // namespace
}  // namespace ctxbroker::test
