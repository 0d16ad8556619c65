// What sessions share and what they do not: brokers, exits, forks and faults.
#include <dlfcn.h>

#include <memory>

#include "tests/clientlib/api/harness.hpp"

namespace ctxbroker::test {
namespace {

class Sessions : public EveryDriver {};
class Forks : public EveryDriver {};
class Faults : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Sessions);
CTXBROKER_ON_EVERY_DRIVER(Forks);
CTXBROKER_ON_EVERY_DRIVER(Faults);

TEST(Backends, GoByName) {
  EXPECT_EQ(parse_backend("cuda"), Backend::kCuda);
  EXPECT_EQ(parse_backend(name_of(Backend::kHost)), Backend::kHost);
  EXPECT_TRUE(throws(ErrorCode::kInvalidArgument, "rocm", [] { (void)parse_backend("rocm"); }));
}

TEST_P(Sessions, DescribeTheirDevice) {
  const Session session(options());
  const DeviceInfo& info = session.info();
  EXPECT_EQ(info.backend, GetParam());
  EXPECT_EQ(info.gpu, options().gpu);
  EXPECT_NE(info.name, "");
  EXPECT_GT(info.multiprocessors, 0);
  EXPECT_TRUE(alive(info.broker_pid));
  const MemoryInfo memory = session.memory();
  EXPECT_GT(memory.free, 0U);
  EXPECT_LE(memory.free, memory.total);
  EXPECT_EQ(memory.sessions, 1U);
}

TEST_P(Sessions, DoNotLoadTheNvidiaDriverGivenAWholeUuid) {
  const Client client(options());
  EXPECT_TRUE(holds(client.stream, client.filled(1, 1), 1));
  EXPECT_EQ(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), nullptr);
}

TEST_P(Sessions, FindOneBrokerByEveryNameOfItsGpu) {
  const Session session(options());
  // In a child, because a process that has loaded the NVIDIA driver cannot usefully fork.
  in_processes(1, [&](int) {
    const int broker = session.info().broker_pid;
    EXPECT_EQ(Session().info().broker_pid, broker);
    EXPECT_EQ(Session({.gpu = session.info().gpu.substr(0, 12)}).info().broker_pid, broker);
    if (on_gpu()) {
      EXPECT_ERROR(kNoDevice, Session({.gpu = "999"}));
    }
  });
}

TEST_P(Sessions, OfDifferentlyNamedBrokersShareNothing) {
  const Session usual(options());
  SessionOptions named = options();
  named.broker = "other-broker_2";
  const Session other(named);
  EXPECT_NE(other.info().broker_pid, usual.info().broker_pid);
  const Buffer buffer(usual, kKiB);
  EXPECT_EQ(other.memory().broker, 0U);
  const Buffer counterpart(other, kKiB);
  (void)counterpart.ipc_handle();
  EXPECT_ERROR(kNotFound, Buffer::open(other, buffer.ipc_handle()));

  setenv("CTXBROKER_NAME", named.broker.c_str(), 1);
  EXPECT_EQ(Session(options()).info().broker_pid, other.info().broker_pid);
}

TEST_P(Sessions, RefuseBadBrokerNames) {
  use_own_sockets();
  SessionOptions bad = options();
  for (const std::string& name : {std::string("a/b"), std::string("a b"), std::string(33, 'a')}) {
    bad.broker = name;
    EXPECT_ERROR(kInvalidArgument, Session(bad)) << name;
  }
  EXPECT_TRUE(brokers().empty());
}

TEST_P(Sessions, StayOpenUntilTheirLastObjectIsGone) {
  const Session observer(options());
  {
    auto session = std::make_unique<Session>(options());
    const Buffer buffer(*session, kKiB);
    Stream stream(*session);
    session.reset();
    stream.fill(buffer, 4U);
    EXPECT_TRUE(holds(stream, buffer, 4));
    EXPECT_EQ(observer.memory().sessions, 2U);
    EXPECT_EQ(observer.memory().session, 0U);
  }
  EXPECT_TRUE(sessions_become(observer, 1));
  EXPECT_TRUE(broker_memory_becomes(observer, 0));
}

TEST_P(Sessions, SynchronizeAllTheirStreams) {
  const Client client(options());
  const Tensor value = client.filled(100, 1);
  Stream other(client.session);
  client.dawdle(other);
  client.triple_and_add(other, value, 1);
  client.session.synchronize();
  EXPECT_TRUE(other.done());
  EXPECT_TRUE(holds(client.stream, value, 4));
}

TEST_P(Sessions, DoNotWaitForAnotherSessionsKernel) {
  const Client busy(options());
  const Client client(options());
  Roadblock roadblock(busy, busy.stream, Roadblock::Kind::kKernel);
  {
    const Tensor value = client.filled(kMiB, 1);
    client.triple_and_add(client.stream, value, 1);
    client.session.synchronize();
    EXPECT_TRUE(holds(client.stream, value.slice(0, 100), 4));
  }
  EXPECT_TRUE(eventually([&] { return client.session.memory().session == 0; }));
  EXPECT_FALSE(busy.stream.done());
}

TEST_P(Sessions, RunTheirQueuedWorkAfterTheirProcessExits) {
  const Client client(options());
  const Tensor value = client.filled(100, 1);
  const IpcHandle handle = value.buffer().ipc_handle();
  in_processes(1, [&](int) {
    const Client child(options());
    const Buffer shared = Buffer::open(child.session, handle);
    child.dawdle(child.stream);
    child.triple_and_add(child.stream, shared, 1);
  });
  ASSERT_TRUE(sessions_become(client.session, 1));
  EXPECT_TRUE(holds(client.stream, value, 4));
}

TEST_P(Sessions, ThatAreKilledMidWorkHarmNobodyAndLeaveNothing) {
  const Client client(options());
  Peer victim([](const Line& line) {
    const Client child(options());
    const Tensor small = child.filled(100, 0);
    const Tensor large = child.filled(kMiB, 0);
    const PinnedBuffer pinned(child.session, 4 * kMiB);
    child.dawdle(child.stream);
    child.triple_and_add(child.stream, small, 1);
    child.triple_and_add(child.stream, large, 1);
    child.stream.download(pinned.span(), large);
    line.notify();
    line.await();
  });
  victim.await();
  victim.kill();
  EXPECT_TRUE(sessions_become(client.session, 1));
  EXPECT_TRUE(broker_memory_becomes(client.session, 0));
  EXPECT_TRUE(holds(client.stream, client.filled(kMiB, 2), 2));
}

TEST_P(Forks, CannotUseOrDisturbTheParentsObjects) {
  auto client = std::make_unique<Client>(options());
  Tensor value = client->filled(100, 1);
  PinnedBuffer pinned(client->session, 400);
  auto event = std::make_unique<Event>(client->session);
  auto queue = std::make_unique<TensorQueue>(client->session, "queue");
  auto communicator =
      std::make_unique<Communicator>(client->session, CommunicatorId::generate(), 0, 1);
  client->stream.record(*event);
  in_processes(1, [&](int) {
    EXPECT_ERROR(kForked, client->stream.fill(value, 2U));
    EXPECT_ERROR(kForked, client->stream.done());
    EXPECT_ERROR(kForked, client->session.synchronize());
    EXPECT_ERROR(kForked, client->session.memory());
    EXPECT_ERROR(kForked, event->done());
    EXPECT_ERROR(kForked, Buffer(client->session, 1));
    EXPECT_ERROR(kForked, queue->try_pop(client->stream));
    EXPECT_ERROR(kForked, communicator->barrier(client->stream));
    communicator.reset();
    queue.reset();
    event.reset();
    pinned = PinnedBuffer();
    value = Tensor();
    client.reset();
  });
  queue->push(value, client->stream);
  communicator->all_reduce(queue->pop(client->stream), ReduceOp::kSum, client->stream);
  client->stream.download(pinned.span(), value);
  client->stream.record(*event);
  event->synchronize();
  EXPECT_EQ(pinned.span<std::uint32_t>().back(), 1U);
}

TEST_P(Forks, CanOpenSessionsOfTheirOwn) {
  const Client parent(options());
  const PinnedBuffer kept(parent.session, 4);
  *kept.data<std::uint32_t>() = 77;
  in_processes(4, [](int i) {
    const Client child(options());
    const PinnedBuffer pinned(child.session, 4);
    child.stream.download(pinned.span(), child.filled(1, i));
    child.stream.synchronize();
    EXPECT_EQ(*pinned.data<int>(), i);
  });
  EXPECT_EQ(*kept.data<std::uint32_t>(), 77U);
  EXPECT_TRUE(sessions_become(parent.session, 1));
}

TEST_P(Forks, DoNotKeepADeadParentsSessionAlive) {
  const Session observer(options());
  Peer parent([](const Line& line) {
    const Session session(options());
    const Buffer buffer(session, 4 * kMiB);
    const Process orphan = Process::fork([&] {
      line.notify();
      line.await();
      line.notify();
    });
    (void)eventually([] { return false; });
  });
  parent.await();
  parent.kill();
  EXPECT_TRUE(sessions_become(observer, 1));
  EXPECT_TRUE(broker_memory_becomes(observer, 0));
  parent.notify();
  EXPECT_NO_THROW(parent.await()) << "the orphan should have been alive all along";
}

TEST_P(Faults, EndTheSessionWhoseWorkWasRunningAndANewOneWorks) {
  Peer waiter([](const Line& line) {
    const Session session(options());
    TensorQueue queue(session, "late");
    line.notify();
    EXPECT_TRUE(holds(session.stream(), queue.pop(session.stream()), 4));
  });
  waiter.await();
  const Client culprit(options());
  culprit.triple_and_add(culprit.stream, {nullptr, 4}, 0);
  EXPECT_ERROR(kDeviceFault, culprit.stream.synchronize());
  EXPECT_ERROR(kDeviceFault, Buffer(culprit.session, 4 * kMiB));

  const Client fresh(options());
  const Tensor value = fresh.filled(100, 1);
  fresh.triple_and_add(fresh.stream, value, 1);
  TensorQueue(fresh.session, "late").push(value, fresh.stream);
  waiter.finish();
  EXPECT_ERROR(kDeviceFault, culprit.session.synchronize());
}

}  // namespace
}  // namespace ctxbroker::test
