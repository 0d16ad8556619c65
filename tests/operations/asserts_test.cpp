// A failed assert, and what kernels print, stay with their own session.
#include <barrier>
#include <thread>

#include "tests/operations/support.hpp"

namespace ctxbroker::test {
namespace {

using testing::ContainsRegex;

class Asserts : public OwnBroker {
 protected:
  /// Fails an assert in a process of its own, with `behind` queued after it.
  static Process offend(const std::function<void(const Client&)>& behind = [](const Client&) {}) {
    return Process::fork([&] {
      const Client client(options());
      const Kernel insist = client.module.kernel("insist");
      EXPECT_TRUE(throws(ErrorCode::kDeviceFault, "answer == 42", [&] {
        client.stream.launch(insist, {}, 7U);
        behind(client);
        client.stream.synchronize();
      }));
      EXPECT_ERROR(kDeviceFault, client.filled(1, 1));
    });
  }

  static void expect_text(Process& offender) {
    const Outcome outcome = offender.wait();
    EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
    EXPECT_THAT(outcome.err,
                ContainsRegex(R"(test_kernels.cu:[0-9]+: .*insist.*: block: \[0,0,0\], )"
                              R"(thread: \[0,0,0\] Assertion `answer == 42` failed.)"));
  }

  /// A client that keeps the GPU busy, and checks its results, until it is told to finish.
  static void bystander(const Line& line) {
    const Client client(options());
    const Tensor values = client.filled(1000, 1);
    line.notify();
    std::atomic<bool> done = false;
    const std::jthread listener([&] {
      line.await();
      done = true;
    });
    for (std::uint32_t expected = 1; !done;) {
      for (std::uint32_t step = 0; step < 100; ++step) {
        client.triple_and_add(client.stream, values, step);
        expected = expected * 3 + step;
      }
      ASSERT_TRUE(holds(client.stream, values, expected));
    }
  }
};
CTXBROKER_ON_EVERY_DRIVER(Asserts);

TEST_P(Asserts, FailOnlyTheirOwnSessionsAndKeepTheContext) {
  constexpr std::uint64_t kRounds = 5;
  Peer busy(bystander);
  busy.await();
  for (std::uint64_t round = 0; round < kRounds; ++round) {
    std::array offenders{offend(), offend()};
    for (Process& offender : offenders) expect_text(offender);
  }
  EXPECT_TRUE(
      eventually([] { return report_brokers().at(0).details().contained_asserts == 2 * kRounds; }));
  EXPECT_EQ(list_brokers().at(0).restarts, 0U);
  busy.notify();
  busy.finish();
}

TEST_P(Asserts, WhatIsQueuedBehindOneMayCostTheContextButNoBystander) {
  Peer busy(bystander);
  busy.await();
  Process offender = offend([](const Client& client) {
    client.triple_and_add(client.stream, {nullptr, 4}, 0);
  });
  expect_text(offender);
  EXPECT_TRUE(eventually([] {
    const std::vector<BrokerStatus> brokers = list_brokers();
    return brokers.at(0).state == BrokerState::kReady && brokers[0].clients.size() == 1;
  }));
  busy.notify();
  busy.finish();
}

TEST_P(Asserts, APeerInACollectiveGetsAnErrorAndNoResult) {
  Peer busy(bystander);
  busy.await();
  const CommunicatorId id = CommunicatorId::generate();
  in_processes(2, [&](int rank) {
    const Client client(options());
    const Kernel insist = client.module.kernel("insist");
    client.stream.launch(insist, {}, 42U);
    const Tensor value = client.filled(10, 1);
    Communicator communicator(client.session, id, rank, 2);
    EXPECT_THROW(
        {
          if (rank == 0) client.stream.launch(insist, {}, 7U);
          communicator.all_reduce(value, ReduceOp::kSum, client.stream);
          client.stream.synchronize();
        },
        Error);
  });
  EXPECT_TRUE(eventually([] {
    const BrokerStatus broker = list_brokers().at(0);
    return broker.restarts == 1 && broker.state == BrokerState::kReady;
  }));
  busy.notify();
  busy.finish();
}

TEST_P(Asserts, WithRecoverAServerAnswersTheNextRequest) {
  const Client server = recovering_client(options());
  const Kernel insist = server.module.kernel("insist");
  const Tensor weights = server.filled(100, 5);
  const Tensor answer = server.filled(100, 0);
  const auto serve = [&](std::uint32_t request) {
    server.stream.launch(insist, {}, request);
    server.stream.copy(answer, weights);
    server.triple_and_add(server.stream, answer, request);
    return holds(server.stream, answer, 15 + request);
  };
  for (int round = 0; round < 3; ++round) {
    EXPECT_TRUE(serve(42));
    EXPECT_TRUE(throws(ErrorCode::kDeviceFault, "answer == 42", [&] { std::ignore = serve(7); }));
  }
  EXPECT_TRUE(serve(42));
  EXPECT_EQ(status_of(server.session).restarts, 0U);
}

TEST_P(Asserts, WithRecoverEachThreadThatLostWorkIsToldOnce) {
  const Client server = recovering_client(options());
  const Kernel insist = server.module.kernel("insist");
  const Tensor answer = server.filled(100, 0);
  std::barrier turn(3);
  const auto pass_turns = [&](int count) {
    for (; count > 0; --count) turn.arrive_and_wait();
  };
  in_threads(3, [&](int thread) {
    if (thread == 0) {
      pass_turns(1);
      server.stream.launch(insist, {}, 7U);
      pass_turns(2);
      EXPECT_ERROR(kDeviceFault, server.stream.synchronize());
      pass_turns(1);
    } else if (thread == 1) {
      pass_turns(2);
      server.stream.fill(answer, 1U);
      pass_turns(2);
      EXPECT_ERROR(kDeviceFault, server.stream.synchronize());
    } else {
      std::ignore = server.filled(1, 1);
      pass_turns(4);
    }
    EXPECT_NO_THROW(server.stream.synchronize());
  });
}

TEST_P(Asserts, WithRecoverAnAssertThatCostsTheContextIsReportedOnce) {
  const Client server = recovering_client(options());
  const Client neighbour(options());
  const Kernel insist = server.module.kernel("insist");
  server.stream.launch(insist, {}, 42U);
  const Tensor value = server.filled(10, 1);
  const TensorQueue shared(server.session, "shared");
  const Stream idle(server.session);
  neighbour.stream.launch(neighbour.dawdle_kernel, {}, 1000U);
  server.stream.launch(insist, {}, 7U);
  EXPECT_TRUE(
      eventually([&] { return throws(ErrorCode::kDeviceFault, "", [&] { idle.synchronize(); }); }));
  server.triple_and_add(server.stream, value, 1);
  EXPECT_TRUE(holds(server.stream, value, 4));
  EXPECT_NO_THROW(neighbour.stream.synchronize());
}

TEST_P(Asserts, WithRecoverADroppedCollectiveFailsItsCommunicator) {
  const Client hit = recovering_client(options());
  const Client peer(options());
  const Tensor ours = hit.filled(10, 1);
  const Tensor theirs = peer.filled(10, 1);
  hit.stream.launch(hit.module.kernel("insist"), {}, 7U);
  ASSERT_TRUE(eventually([] { return report_brokers().at(0).details().contained_asserts == 1; }));
  const CommunicatorId id = CommunicatorId::generate();
  in_threads(2, [&](int rank) {
    const Client& client = rank == 0 ? hit : peer;
    Communicator communicator(client.session, id, rank, 2);
    const auto reduce = [&] {
      communicator.all_reduce(rank == 0 ? ours : theirs, ReduceOp::kSum, client.stream);
      client.stream.synchronize();
    };
    if (rank == 0) {
      EXPECT_ERROR(kDeviceFault, reduce());
    }
    EXPECT_ERROR(kPeerFailed, reduce());
  });
}

TEST_P(Asserts, WhatAKernelPrintsIsOnItsOwnProcesssOutputByTheNextSynchronize) {
  const auto print = [](std::uint32_t lines) {
    return Process::fork([lines] {
      const Client client(options());
      for (int round = 0; round < 3; ++round) {
        client.stream.launch(client.module.kernel("chatter"), {}, lines);
        client.stream.synchronize();
        std::ignore = write(STDOUT_FILENO, "|", 1);
      }
    });
  };
  std::array printers{print(1), print(2), print(300)};
  for (std::size_t next = 0; const std::uint32_t count : {1, 2, 300}) {
    std::string round;
    for (std::uint32_t line = 0; line < count; ++line) {
      const std::string number = std::to_string(line);
      round += "\x1b[2J" + std::string(100 - number.size(), '0') + number + '\n';
    }
    round += '|';
    EXPECT_EQ(printers.at(next++).wait().out, round + round + round);
  }
}

}  // namespace
}  // namespace ctxbroker::test
