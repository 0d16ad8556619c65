// The order of work within and between streams.
#include <atomic>
#include <random>

#include "tests/clientlib/api/harness.hpp"

namespace ctxbroker::test {
namespace {

class Streams : public EveryDriver {};
class Events : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Streams);
CTXBROKER_ON_EVERY_DRIVER(Events);

TEST_P(Streams, RunThousandsOfCommandsInOrder) {
  const Client client(options());
  const Tensor value = client.filled(1, 0);
  std::uint32_t expected = 0;
  client.dawdle(client.stream);
  for (std::uint32_t i = 0; i < 5000; ++i) {
    client.triple_and_add(client.stream, value, i);
    expected = expected * 3 + i;
  }
  EXPECT_TRUE(holds(client.stream, value, expected));
}

TEST_P(Streams, GoOnWhileAnotherIsBlocked) {
  const Client client(options());
  Stream other(client.session);
  EXPECT_TRUE(other.done());
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor held = client.filled(100, 1);
    const Tensor moving = client.filled(100, 1);
    Roadblock roadblock(client, client.stream, kind);
    client.triple_and_add(client.stream, held, 1);
    client.triple_and_add(other, moving, 2);
    EXPECT_TRUE(holds(other, moving, 5));
    EXPECT_TRUE(holds(other, held, 1));
    EXPECT_FALSE(client.stream.done());
    roadblock.lift();
    EXPECT_TRUE(eventually([&] { return client.stream.done(); }));
    EXPECT_TRUE(holds(other, held, 4));
  }
}

TEST_P(Streams, ThatAreFullHoldUpOnlyTheirCaller) {
  constexpr std::uint32_t kCommands = 5000;
  const Client client(options());
  Stream full(client.session);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor value = client.filled(1, 0);
    Roadblock roadblock(client, full, kind);
    std::atomic<std::uint32_t> queued = 0;
    std::uint32_t expected = 0;
    in_threads(2, [&](int thread) {
      if (thread == 0) {
        for (; queued < kCommands; ++queued) {
          client.triple_and_add(full, value, queued);
          expected = expected * 3 + queued;
        }
        return;
      }
      EXPECT_TRUE(eventually([&] { return queued >= 500; }));
      for (std::uint32_t i = 0; i < 50; ++i) {
        EXPECT_TRUE(holds(client.stream, client.filled(1, i), i));
      }
      EXPECT_LT(queued, kCommands);
      roadblock.lift();
    });
    EXPECT_TRUE(holds(full, value, expected));
  }
}

TEST_P(Streams, FinishTheirWorkAfterTheyAreDestroyed) {
  const Client client(options());
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor value = client.filled(100, 1);
    std::optional<Stream> doomed(client.session);
    Roadblock roadblock(client, *doomed, kind);
    client.dawdle(*doomed);
    client.triple_and_add(*doomed, value, 1);
    doomed.reset();

    Stream successor(client.session);
    EXPECT_TRUE(successor.done());
    EXPECT_TRUE(holds(successor, value, 1));
    roadblock.lift();
    client.session.synchronize();
    EXPECT_TRUE(holds(successor, value, 4));
  }
}

TEST_P(Streams, AndEventsCanComeAndGoWithoutEnd) {
  const Client client(options());
  const Tensor value = client.filled(1, 0);
  std::uint32_t expected = 0;
  Event previous(client.session);
  for (std::uint32_t i = 0; i < 5000; ++i) {
    Stream stream(client.session);
    stream.wait(previous);
    client.triple_and_add(stream, value, i);
    expected = expected * 3 + i;
    previous = Event(client.session);
    stream.record(previous);
    // Bounds the streams that are busy at once, as each costs device memory.
    if (i % 50 == 0) previous.synchronize();
  }
  client.stream.wait(previous);
  EXPECT_TRUE(holds(client.stream, value, expected));
}

TEST_P(Streams, OfOneSessionServeManyThreads) {
  const Client client(options());
  in_threads(6, [&](int thread) {
    Stream stream(client.session);
    Event event(client.session);
    std::mt19937 random(thread);
    for (std::uint32_t round = 0; round < 30; ++round) {
      const auto start = static_cast<std::uint32_t>(random());
      const Words words(round % 5 == 0 ? 300'000 : 1 + random() % 1000, start);
      const Buffer buffer(client.session, words.size() * 4);
      stream.upload(buffer, words);
      client.triple_and_add(stream, buffer, round);
      stream.record(event);
      client.stream.wait(event);
      if (round % 7 == 0) client.session.synchronize();
      ASSERT_TRUE(holds(client.stream, buffer, start * 3 + round));
    }
  });
}

TEST_P(Streams, CanBeSharedByThreads) {
  const Client client(options());
  const Kernel count_up = client.module.kernel("count_up");
  in_threads(4, [&](int) {
    for (int i = 0; i < 1000; ++i) client.stream.launch(count_up, {});
  });
  EXPECT_TRUE(holds(client.stream, client.module.global("counter"), 100 + 4000));
}

TEST_P(Streams, RefuseObjectsOfAnotherSession) {
  const Client client(options());
  const Client neighbour(options());
  Event foreign(neighbour.session);
  EXPECT_ERROR(kInvalidArgument, client.stream.record(foreign));
  EXPECT_ERROR(kInvalidArgument, client.stream.wait(foreign));
  EXPECT_ERROR(kInvalidArgument, client.stream.launch(neighbour.dawdle_kernel, {}, 0U));
  EXPECT_TRUE(holds(client.stream, client.filled(1, 1), 1));
}

TEST_P(Streams, AndEventsRefuseUseAfterAMove) {
  const Session session(options());
  Stream stream(session);
  Event event(session);
  Stream new_stream = std::move(stream);
  const Event new_event = std::move(event);
  // NOLINTBEGIN(bugprone-use-after-move): the state under test.
  EXPECT_ERROR(kInvalidArgument, stream.synchronize());
  EXPECT_ERROR(kInvalidArgument, event.done());
  EXPECT_ERROR(kInvalidArgument, new_stream.record(event));
  // NOLINTEND(bugprone-use-after-move)
  EXPECT_TRUE(new_event.done());
}

TEST_P(Events, ThatWereNeverRecordedHoldNothingUp) {
  const Client client(options());
  const Event event(client.session);
  EXPECT_TRUE(event.done());
  event.synchronize();
  client.stream.wait(event);
  EXPECT_TRUE(holds(client.stream, client.filled(1, 1), 1));
}

TEST_P(Events, AreDoneOnlyWhenTheWorkBeforeThemIs) {
  const Client client(options());
  Event before(client.session);
  Event behind(client.session);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    client.stream.record(before);
    Roadblock roadblock(client, client.stream, kind);
    client.stream.record(behind);
    before.synchronize();
    EXPECT_TRUE(before.done());
    EXPECT_FALSE(behind.done());
    roadblock.lift();
    EXPECT_TRUE(eventually([&] { return behind.done(); }));
  }
}

TEST_P(Events, BindAWaitToTheRecordThatCameBeforeIt) {
  const Client client(options());
  Stream producer(client.session);
  Stream consumer(client.session);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor value = client.filled(100, 0);
    Roadblock roadblock(client, producer, kind);
    {
      Event event(client.session);
      client.triple_and_add(producer, value, 1);
      producer.record(event);
      consumer.wait(event);
      client.triple_and_add(consumer, value, 2);
      client.stream.record(event);
      event.synchronize();
    }
    EXPECT_FALSE(consumer.done());
    roadblock.lift();
    EXPECT_TRUE(holds(consumer, value, 5));
  }
}

TEST_P(Events, DoNotBindAWaitToALaterRecord) {
  const Client client(options());
  Stream producer(client.session);
  Stream consumer(client.session);
  Event event(client.session);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Tensor value = filled(client.session, producer, 100, 3);
    producer.record(event);
    // The wait is still queued in the broker when the event is recorded again.
    Roadblock delay(client, consumer, Roadblock::Kind::kCollective);
    consumer.wait(event);
    Roadblock roadblock(client, producer, kind);
    producer.record(event);
    delay.lift();
    EXPECT_TRUE(holds(consumer, value, 3));
    EXPECT_FALSE(event.done());
  }
}

TEST_P(Events, OrderARandomRelayOverManyStreams) {
  const Client client(options());
  const Tensor value = client.filled(64, 0);
  std::vector<Stream> streams;
  std::vector<Event> events;
  streams.reserve(20);
  events.reserve(3);
  for (int i = 0; i < 20; ++i) streams.emplace_back(client.session);
  for (int i = 0; i < 3; ++i) events.emplace_back(client.session);

  std::mt19937 random(3);
  std::uint32_t expected = 0;
  Event* baton = events.data();
  Roadblock roadblock(client, client.stream, Roadblock::Kind::kCollective);
  client.stream.record(*baton);
  for (std::uint32_t step = 0; step < 1000; ++step) {
    if (step == 500) roadblock.lift();
    Stream& stream = streams[random() % streams.size()];
    stream.wait(*baton);
    client.triple_and_add(stream, value, step);
    expected = expected * 3 + step;
    baton = &events[random() % events.size()];
    stream.record(*baton);
  }
  baton->synchronize();
  EXPECT_TRUE(holds(client.stream, value, expected));
}

TEST_P(Events, MeasureTheDevicesTime) {
  const Client client(options());
  Event start(client.session, Event::Timing::kOn);
  Event middle(client.session, Event::Timing::kOn);
  Event end(client.session, Event::Timing::kOn);
  client.stream.record(start);
  client.stream.launch(client.dawdle_kernel, {}, 20U);
  client.stream.record(middle);
  client.stream.launch(client.dawdle_kernel, {}, 20U);
  client.stream.record(end);
  // The kernels watch the clock themselves, so load can only make them longer.
  const double whole = end.since(start).count();
  EXPECT_GT(whole, 39.0);
  EXPECT_NEAR(middle.since(start).count() + end.since(middle).count(), whole, 0.1);
}

TEST_P(Events, MeasureOnlyWhenTimedAndRecorded) {
  const Session session(options());
  Event timed(session, Event::Timing::kOn);
  Event untimed(session);
  const Event unrecorded(session, Event::Timing::kOn);
  session.stream().record(timed);
  session.stream().record(untimed);
  EXPECT_ERROR(kInvalidArgument, timed.since(untimed));
  EXPECT_ERROR(kInvalidArgument, untimed.since(timed));
  EXPECT_ERROR(kInvalidArgument, timed.since(unrecorded));
  EXPECT_EQ(timed.since(timed).count(), 0.0);
}

}  // namespace
}  // namespace ctxbroker::test
