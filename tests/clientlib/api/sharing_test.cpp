// Memory that passes between clients, by IPC handle and by tensor queue.
#include <algorithm>
#include <numeric>

#include "tests/clientlib/api/harness.hpp"

namespace ctxbroker::test {
namespace {

using std::chrono::milliseconds;

class IpcHandles : public EveryDriver {};
class TensorQueues : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(IpcHandles);
CTXBROKER_ON_EVERY_DRIVER(TensorQueues);

TEST_P(IpcHandles, MapTheSameMemoryInAnotherProcess) {
  const Client client(options());
  for (const std::size_t count : {100UL, kMiB}) {
    // Keeps the small tensor off the start of its slab.
    const Tensor neighbour = client.filled(100, 9);
    const Tensor tensor = client.filled(count, 1);
    const IpcHandle handle = tensor.buffer().ipc_handle();
    const std::size_t before = client.session.memory().broker;
    in_processes(1, [&](int) {
      const Client child(options());
      const Buffer opened = Buffer::open(child.session, handle);
      EXPECT_EQ(opened.size(), count * 4);
      EXPECT_LE(child.session.memory().broker, before);
      child.triple_and_add(child.stream, opened, 1);
      EXPECT_TRUE(holds(child.stream, opened, 4));
    });
    EXPECT_TRUE(holds(client.stream, tensor, 4));
    EXPECT_TRUE(holds(client.stream, neighbour, 9));
  }
}

TEST_P(IpcHandles, CanBeOpenedRepeatedlyAndByTheirOwner) {
  const Client owner(options());
  const Session other(options());
  const Tensor tensor = owner.filled(100, 1);
  const IpcHandle handle = tensor.buffer().ipc_handle();
  for (const Session& session : {owner.session, other}) {
    Buffer first = Buffer::open(session, handle);
    const Buffer second = Buffer::open(session, handle);
    first = Buffer();
    session.synchronize();
    EXPECT_TRUE(holds(session.stream(), second, 1));
  }
  EXPECT_TRUE(holds(owner.stream, tensor, 1));
}

TEST_P(IpcHandles, KeepMemoryUntilTheLastHolderLetsGoOrDies) {
  const Session session(options());
  Peer producer([](const Line& line) {
    const Client child(options());
    const Tensor tensor = child.filled(kMiB, 6);
    line.send(tensor.buffer().ipc_handle());
    line.await();
  });
  const auto handle = producer.receive<IpcHandle>();
  Buffer held = Buffer::open(session, handle);
  producer.kill();
  ASSERT_TRUE(sessions_become(session, 1));
  EXPECT_TRUE(holds(session.stream(), held, 6));

  Peer last([passed_on = held.ipc_handle()](const Line& line) {
    const Session child(options());
    const Buffer buffer = Buffer::open(child, passed_on);
    line.notify();
    line.await();
    line.send(static_cast<bool>(holds(child.stream(), buffer, 6)));
    line.await();
  });
  last.await();
  held = Buffer();
  session.synchronize();
  EXPECT_EQ(session.memory().broker, 4 * kMiB);
  last.notify();
  EXPECT_TRUE(last.receive<bool>());
  last.kill();
  EXPECT_TRUE(broker_memory_becomes(session, 0));
  EXPECT_ERROR(kNotFound, Buffer::open(session, handle));
}

TEST_P(IpcHandles, KeepASmallBlockFromReuseWithinItsSlab) {
  const Client owner(options());
  const Session holder(options());
  const Tensor keeps_the_slab = owner.filled(256, 0);
  const Buffer held = Buffer::open(holder, owner.filled(256, 1).buffer().ipc_handle());
  owner.session.synchronize();
  // Enough to take every free block of the slab.
  std::vector<Tensor> successors(2 * kMiB / kKiB + 10);
  for (Tensor& successor : successors) successor = filled(owner.session, owner.stream, 256, 2);
  owner.session.synchronize();
  EXPECT_TRUE(holds(holder.stream(), held, 1));
}

TEST_P(IpcHandles, KeepMemoryForWorkThatAnImporterHasQueued) {
  const Client owner(options());
  const Client importer(options());
  for (const auto kind : Roadblock::kKinds) {
    for (const std::size_t count : {256UL, kMiB}) {
      SCOPED_TRACE(testing::Message() << count << " words " << kind);
      const Tensor witness = importer.filled(count, 0);
      Roadblock roadblock(importer, importer.stream, kind);
      importer.stream.copy(
          witness, Buffer::open(importer.session, owner.filled(count, 1).buffer().ipc_handle()));
      owner.session.synchronize();
      const Tensor successor = owner.filled(count, 2);
      roadblock.lift();
      EXPECT_TRUE(holds(importer.stream, witness, 1));
    }
  }
}

TEST_P(IpcHandles, ThatAreStaleOrMadeUpAreRefused) {
  const Client owner(options());
  const Session other(options());
  const IpcHandle stale = Buffer(owner.session, 4 * kMiB).ipc_handle();
  ASSERT_TRUE(broker_memory_becomes(owner.session, 0));
  const Buffer successor(owner.session, 4 * kMiB);
  (void)successor.ipc_handle();
  EXPECT_ERROR(kNotFound, Buffer::open(other, stale));

  IpcHandle made_up;
  EXPECT_ERROR(kNotFound, Buffer::open(other, made_up));
  std::ranges::copy(random_bytes(made_up.bytes.size(), 1), made_up.bytes.begin());
  EXPECT_ERROR(kNotFound, Buffer::open(other, made_up));
  EXPECT_ERROR(kInvalidArgument, Buffer().ipc_handle());
  EXPECT_EQ(Buffer::open(other, successor.ipc_handle()).size(), 4 * kMiB);
}

TEST_P(TensorQueues, PassAViewWithItsTypeAndShapeAndNoCopy) {
  const Client producer(options());
  TensorQueue queue(producer.session, "views");
  const Tensor whole(producer.session, DType::kInt32, {4, 1, 2});
  producer.stream.upload(whole, Words{0, 1, 2, 3, 4, 5, 6, 7});
  queue.push(whole.slice(1, 3), producer.stream);
  in_processes(1, [](int) {
    const Session session(options());
    const Tensor view = TensorQueue(session, "views").pop(session.stream());
    EXPECT_EQ(view.dtype(), DType::kInt32);
    EXPECT_EQ(view.shape(), (Shape{2, 1, 2}));
    EXPECT_EQ(session.stream().download<std::uint32_t>(view), (Words{2, 3, 4, 5}));
    session.stream().fill(view, 9);
    session.synchronize();
  });
  EXPECT_EQ(producer.stream.download<std::uint32_t>(whole), (Words{0, 1, 9, 9, 9, 9, 6, 7}));
}

TEST_P(TensorQueues, PassScalarsAndEmptyTensors) {
  const Session producer(options());
  const Session consumer(options());
  TensorQueue in(producer, "shapes");
  TensorQueue out(consumer, "shapes");
  for (const Shape& shape : {Shape{}, Shape{0}, Shape{3, 0}, Shape(Tensor::kMaxDimensions, 1)}) {
    in.push(Tensor(producer, DType::kBfloat16, shape), producer.stream());
    EXPECT_EQ(out.pop(consumer.stream()).shape(), shape);
  }
}

TEST_P(TensorQueues, OrderTheConsumerAfterASlowProducer) {
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Client consumer(options());
    TensorQueue queue(consumer.session, "slow");
    Peer producer([kind](const Line& line) {
      const Client child(options());
      const Tensor tensor = child.filled(1000, 0);
      Roadblock roadblock(child, child.stream, kind);
      child.stream.fill(tensor, 1U);
      TensorQueue(child.session, "slow").push(tensor, child.stream);
      line.notify();
      line.await();
    });
    producer.await();
    const Tensor tensor = queue.pop(consumer.stream);
    consumer.triple_and_add(consumer.stream, tensor, 2);
    EXPECT_FALSE(consumer.stream.done());
    producer.notify();
    EXPECT_TRUE(holds(consumer.stream, tensor, 5));
    producer.finish();
  }
}

TEST_P(TensorQueues, DeliverWhatAKilledProducerHadPushed) {
  const Client consumer(options());
  TensorQueue queue(consumer.session, "legacy");
  Peer producer([](const Line& line) {
    const Client child(options());
    TensorQueue out(child.session, "legacy");
    child.dawdle(child.stream);
    out.push(filled(child.session, child.stream, kMiB, 1), child.stream);
    out.push(filled(child.session, child.stream, 10, 2), child.stream);
    line.notify();
    line.await();
  });
  producer.await();
  producer.kill();
  EXPECT_TRUE(holds(consumer.stream, queue.pop(consumer.stream), 1));
  ASSERT_TRUE(sessions_become(consumer.session, 1));
  EXPECT_TRUE(holds(consumer.stream, queue.pop(consumer.stream), 2));
  EXPECT_TRUE(broker_memory_becomes(consumer.session, 0));
}

TEST_P(TensorQueues, ReportFullAndEmptyAndKeepTheirOrder) {
  const Client client(options());
  Stream& stream = client.stream;
  TensorQueue queue(client.session, "short", 2);
  TensorQueue reopened(client.session, "short", 100);
  EXPECT_FALSE(queue.try_pop(stream));
  EXPECT_FALSE(queue.try_pop(stream, milliseconds(20)));
  EXPECT_TRUE(queue.try_push(client.filled(1, 1), stream));
  EXPECT_TRUE(reopened.try_push(client.filled(1, 2), stream));
  EXPECT_FALSE(queue.try_push(client.filled(1, 3), stream));
  EXPECT_FALSE(reopened.try_push(client.filled(1, 4), stream, milliseconds(20)));
  EXPECT_FALSE(TensorQueue(client.session, "another").try_pop(stream));

  EXPECT_TRUE(holds(stream, queue.pop(stream), 1));
  EXPECT_TRUE(queue.try_push(client.filled(1, 5), stream));
  EXPECT_TRUE(holds(stream, queue.try_pop(stream).value_or(Tensor()), 2));
  EXPECT_TRUE(holds(stream, queue.pop(stream), 5));
  EXPECT_FALSE(queue.try_pop(stream));
}

TEST_P(TensorQueues, WakeThreadsOfOneSessionThatWaitForEachOther) {
  const Session session(options());
  TensorQueue queue(session, "narrow", 1);
  in_threads(2, [&](int thread) {
    Stream stream(session);
    for (std::uint32_t i = 0; i < 200; ++i) {
      if (thread == 0) {
        queue.push(filled(session, stream, 10, i), stream);
      } else {
        const auto tensor = queue.try_pop(stream, milliseconds::max());
        EXPECT_TRUE(holds(stream, tensor.value_or(Tensor()), i));
      }
    }
  });
}

TEST_P(TensorQueues, GiveEachTensorToExactlyOneOfManyConsumers) {
  constexpr int kPairs = 3;
  constexpr std::uint32_t kEach = 50;
  const Session session(options());
  const TensorQueue work(session, "work", 4);
  TensorQueue results(session, "results", std::size_t{kPairs} * kEach);
  in_processes(2 * kPairs, [&](int process) {
    const Session child(options());
    Stream& stream = child.stream();
    TensorQueue shared(child, "work");
    TensorQueue done(child, "results");
    for (std::uint32_t i = 0; i < kEach; ++i) {
      if (process < kPairs) {
        shared.push(filled(child, stream, 1, process * kEach + i), stream);
      } else {
        done.push(shared.pop(stream), stream);
      }
    }
  });
  Words seen;
  while (const auto tensor = results.try_pop(session.stream())) {
    seen.push_back(session.stream().download<std::uint32_t>(*tensor).at(0));
  }
  Words expected(std::size_t{kPairs} * kEach);
  std::iota(expected.begin(), expected.end(), 0U);
  std::sort(seen.begin(), seen.end());
  EXPECT_EQ(seen, expected);
  EXPECT_TRUE(broker_memory_becomes(session, 0));
}

TEST_P(TensorQueues, AreNotBlockedByAProcessKilledWhileItWaits) {
  const Client client(options());
  TensorQueue queue(client.session, "contested", 1);
  for (const bool pushing : {false, true}) {
    if (pushing) queue.push(client.filled(1, 1), client.stream);
    Peer victim([pushing](const Line& line) {
      const Client child(options());
      TensorQueue contested(child.session, "contested");
      const Tensor tensor = child.filled(1, 2);
      line.notify();
      if (pushing) contested.push(tensor, child.stream);
      if (!pushing) (void)contested.pop(child.stream);
    });
    victim.await();
    client.dawdle(client.stream);
    client.stream.synchronize();
    victim.kill();
    ASSERT_TRUE(sessions_become(client.session, 1));
    if (!pushing) queue.push(client.filled(1, 1), client.stream);
    EXPECT_TRUE(holds(client.stream, queue.try_pop(client.stream).value_or(Tensor()), 1));
    EXPECT_FALSE(queue.try_pop(client.stream));
  }
}

TEST_P(TensorQueues, DropTheirTensorsWhenTheLastOpeningCloses) {
  const Client client(options());
  {
    TensorQueue queue(client.session, "brief");
    queue.push(client.filled(kMiB, 1), client.stream);
    client.session.synchronize();
    EXPECT_EQ(client.session.memory().broker, 4 * kMiB);
  }
  EXPECT_TRUE(broker_memory_becomes(client.session, 0));
  EXPECT_FALSE(TensorQueue(client.session, "brief").try_pop(client.stream));
}

TEST_P(TensorQueues, RefuseBadArguments) {
  const Client client(options());
  const Client neighbour(options());
  const Session& session = client.session;
  EXPECT_ERROR(kInvalidArgument, TensorQueue(session, ""));
  EXPECT_ERROR(kInvalidArgument, TensorQueue(session, std::string(256, 'q')));
  EXPECT_ERROR(kInvalidArgument, TensorQueue(session, "q", 0));
  EXPECT_ERROR(kInvalidArgument, TensorQueue(session, "q", TensorQueue::kMaxCapacity + 1));

  TensorQueue queue(session, std::string(255, '/'), TensorQueue::kMaxCapacity);
  EXPECT_ERROR(kInvalidArgument, queue.push(neighbour.filled(1, 1), client.stream));
  EXPECT_ERROR(kInvalidArgument, queue.push(client.filled(1, 1), neighbour.stream));
  EXPECT_ERROR(kInvalidArgument, queue.try_pop(neighbour.stream));
  EXPECT_FALSE(queue.try_pop(client.stream));
}

}  // namespace
}  // namespace ctxbroker::test
