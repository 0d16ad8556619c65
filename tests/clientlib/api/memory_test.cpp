// Buffers, tensors and pinned memory, and the copies and fills between them.
#include <algorithm>
#include <cstring>
#include <limits>
#include <map>
#include <random>

#include "tests/clientlib/api/harness.hpp"

namespace ctxbroker::test {
namespace {

constexpr std::size_t kHuge = std::numeric_limits<std::size_t>::max();

class Buffers : public EveryDriver {};
class Tensors : public EveryDriver {};
class PinnedMemory : public EveryDriver {};
class Copies : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Buffers);
CTXBROKER_ON_EVERY_DRIVER(Tensors);
CTXBROKER_ON_EVERY_DRIVER(PinnedMemory);
CTXBROKER_ON_EVERY_DRIVER(Copies);

TEST_P(Buffers, AreAlignedAndKeepTheirContentsWhileOthersComeAndGo) {
  const Session session(options());
  Stream& stream = session.stream();
  std::mt19937 random(1);
  std::map<std::uint32_t, Buffer> live;
  for (std::uint32_t tag = 0; tag < 300; ++tag) {
    const std::size_t scale = std::size_t{1} << (random() % 21);
    const std::size_t bytes = 4 * (1 + random() % scale);
    Buffer buffer(session, bytes);
    ASSERT_EQ(buffer.size(), bytes);
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(buffer.data()) % 256, 0U);
    stream.fill(buffer, tag);
    live.emplace(tag, std::move(buffer));
    if (live.size() < 40) continue;
    const auto victim = std::next(live.begin(), static_cast<int>(random() % live.size()));
    ASSERT_TRUE(holds(stream, victim->second, victim->first));
    live.erase(victim);
  }
  for (const auto& [tag, buffer] : live) EXPECT_TRUE(holds(stream, buffer, tag));
}

TEST_P(Buffers, SharePagesWhenSmall) {
  const Session session(options());
  std::vector<Buffer> buffers(1000);
  for (Buffer& buffer : buffers) buffer = Buffer(session, 1000);
  EXPECT_EQ(session.memory().session, 2 * kMiB);
}

TEST_P(Buffers, GiveTheirMemoryBack) {
  const Session session(options());
  EXPECT_EQ(session.memory().broker, 0U);
  {
    const Buffer buffer(session, 63 * kMiB);
    session.stream().fill(buffer, 1U);
    EXPECT_EQ(session.memory().session, 64 * kMiB);
    EXPECT_EQ(session.memory().broker, 64 * kMiB);
  }
  EXPECT_TRUE(broker_memory_becomes(session, 0));
  EXPECT_EQ(session.memory().session, 0U);
}

TEST_P(Buffers, DoNotPileUpInALoop) {
  const Session session(options());
  for (std::uint32_t i = 0; i < 200; ++i) {
    const Buffer buffer(session, 200 * kKiB);
    session.stream().fill(buffer, i);
    session.synchronize();
  }
  EXPECT_TRUE(eventually([&] { return session.memory().session <= 4 * kMiB; }));
}

TEST_P(Buffers, AreNotReusedWhileQueuedWorkMayTouchThem) {
  const Client client(options());
  Stream blocked(client.session);
  for (const auto kind : Roadblock::kKinds) {
    for (const std::size_t bytes : {kKiB, 4 * kMiB}) {
      SCOPED_TRACE(testing::Message() << bytes << " bytes " << kind);
      const Tensor witness = client.filled(bytes / 4, 0);
      Roadblock roadblock(client, blocked, kind);
      {
        const Buffer doomed(client.session, bytes);
        blocked.fill(doomed, 1U);
        client.triple_and_add(blocked, doomed, 4);
        blocked.copy(witness, doomed);
      }
      std::vector<Tensor> successors(4);
      for (Tensor& successor : successors) successor = client.filled(bytes / 4, 2);
      roadblock.lift();
      EXPECT_TRUE(holds(blocked, witness, 7));
      for (const Tensor& successor : successors) EXPECT_TRUE(holds(blocked, successor, 2));
    }
  }
}

TEST_P(Buffers, LargerThanTheDeviceAreRefusedAndTheSessionGoesOn) {
  const Client client(options());
  const Tensor kept = client.filled(kMiB, 5);
  const MemoryInfo before = client.session.memory();
  for (const std::size_t bytes : {before.total + 2 * kMiB, kHuge / 2, kHuge - 100, kHuge}) {
    EXPECT_ERROR(kOutOfMemory, Buffer(client.session, bytes)) << bytes;
  }
  EXPECT_EQ(client.session.memory().broker, before.broker);
  EXPECT_TRUE(holds(client.stream, kept, 5));
  EXPECT_TRUE(holds(client.stream, client.filled(kMiB, 6), 6));
}

TEST_P(Buffers, CanFillTheDeviceAndFitAgainRightAfterAFree) {
  if (on_gpu()) GTEST_SKIP() << "would starve the GPU's other users";
  const Client client(options());
  const std::size_t share = client.session.memory().total / 10 * 3;
  std::vector<Buffer> buffers(3);
  for (Buffer& buffer : buffers) buffer = Buffer(client.session, share);
  EXPECT_ERROR(kOutOfMemory, Buffer(client.session, share));

  client.dawdle(client.stream);
  buffers.pop_back();
  const Buffer again(client.session, share);
  const DeviceSpan end = again.span().subspan(share / 4 * 4 - kKiB, kKiB);
  client.stream.fill(end, 3U);
  EXPECT_TRUE(holds(client.stream, end, 3));
}

TEST_P(Buffers, MayBeEmpty) {
  const Session session(options());
  Stream& stream = session.stream();
  const Buffer empty(session, 0);
  EXPECT_EQ(empty.size(), 0U);
  stream.fill(empty, 1U);
  stream.copy(empty, Buffer());
  stream.upload(empty, Words());
  EXPECT_EQ(stream.download<std::uint32_t>(empty), Words());
  EXPECT_EQ(PinnedBuffer(session, 0).size(), 0U);
  EXPECT_EQ(Tensor(session, DType::kFloat32, {3, 0, 2}).count(), 0U);
}

TEST_P(Buffers, TakeTheirMemoryAlongWhenMoved) {
  const Session session(options());
  Buffer first(session, 4 * kMiB);
  session.stream().fill(first, 9U);
  Buffer second(session, 8 * kMiB);
  second = std::move(first);
  // NOLINTNEXTLINE(bugprone-use-after-move): the state under test.
  EXPECT_EQ(first.data(), nullptr);
  EXPECT_TRUE(holds(session.stream(), second, 9));
  EXPECT_TRUE(broker_memory_becomes(session, 4 * kMiB));
}

TEST(DeviceSpans, GiveOnlyPartsThatFit) {
  std::array<std::byte, 100> memory{};
  const DeviceSpan span{memory.data(), memory.size()};
  EXPECT_EQ(span.subspan(10, 90).data, &memory[10]);
  EXPECT_EQ(span.subspan(10, 90).size, 90U);
  EXPECT_EQ(span.subspan(100, 0).size, 0U);
  EXPECT_ERROR(kInvalidArgument, span.subspan(10, 91));
  EXPECT_ERROR(kInvalidArgument, span.subspan(101, 0));
  EXPECT_ERROR(kInvalidArgument, span.subspan(2, kHuge));
}

TEST(DTypes, HaveSizesAndNames) {
  static_assert(dtype_of<float>() == DType::kFloat32 && dtype_of<double>() == DType::kFloat64);
  static_assert(dtype_of<std::int8_t>() == DType::kInt8 && dtype_of<unsigned>() == DType::kUint32);
  EXPECT_EQ(size_of(DType::kFloat8E5M2), 1U);
  EXPECT_EQ(size_of(DType::kBfloat16), 2U);
  EXPECT_EQ(size_of(DType::kUint64), 8U);
  EXPECT_EQ(name_of(DType::kFloat32), "float32");
  EXPECT_EQ(name_of(DType::kBfloat16), "bfloat16");
  EXPECT_ERROR(kInvalidArgument, size_of(static_cast<DType>(200)));
}

TEST_P(Tensors, ShareMemoryWithTheirSlicesAndReshapes) {
  const Session session(options());
  Stream& stream = session.stream();
  const Tensor matrix(session, DType::kUint32, {4, 2});
  EXPECT_EQ(matrix.count(), 8U);
  EXPECT_EQ(matrix.span().size, 32U);
  const Tensor rows = matrix.slice(1, 3);
  EXPECT_EQ(rows.shape(), (Shape{2, 2}));
  EXPECT_EQ(rows.dtype(), DType::kUint32);
  EXPECT_EQ(&rows.buffer(), &matrix.buffer());

  stream.fill(matrix, 0U);
  stream.fill(rows, 1U);
  stream.fill(rows.reshape({4}).slice(3, 4), 2U);
  EXPECT_EQ(stream.download<std::uint32_t>(matrix), (Words{0, 0, 1, 1, 1, 2, 0, 0}));
  EXPECT_EQ(matrix.slice(4, 4).count(), 0U);
  EXPECT_EQ(Tensor(session, DType::kFloat64, {}).count(), 1U);
}

TEST_P(Tensors, KeepTheirBufferUntilTheLastSliceIsGone) {
  const Client client(options());
  Tensor slice = client.filled(kMiB, 7).slice(10, 20);
  client.session.synchronize();
  EXPECT_EQ(client.session.memory().broker, 4 * kMiB);
  EXPECT_TRUE(holds(client.stream, slice, 7));
  slice = Tensor();
  EXPECT_TRUE(broker_memory_becomes(client.session, 0));
}

TEST_P(Tensors, TakeOverABuffer) {
  const Session session(options());
  Buffer buffer(session, 16);
  session.stream().upload(buffer, Words{1, 2, 3, 4});
  const Tensor tensor(std::move(buffer), DType::kUint32, {3}, 4);
  EXPECT_EQ(session.stream().download<std::uint32_t>(tensor), (Words{2, 3, 4}));
  EXPECT_EQ(tensor.buffer().size(), 16U);
}

TEST_P(Tensors, RefuseImpossibleShapes) {
  const Session session(options());
  constexpr DType kType = DType::kFloat32;
  EXPECT_EQ(Tensor(session, kType, Shape(Tensor::kMaxDimensions, 1)).count(), 1U);
  EXPECT_ERROR(kInvalidArgument, Tensor(session, kType, Shape(Tensor::kMaxDimensions + 1, 1)));
  EXPECT_ERROR(kInvalidArgument, Tensor(session, kType, {kHuge / 4 + 2}));
  EXPECT_ERROR(kInvalidArgument, Tensor(session, kType, {1UL << 32, 1UL << 32}));
  EXPECT_ERROR(kInvalidArgument, Tensor(Buffer(session, 16), kType, {5}));
  EXPECT_ERROR(kInvalidArgument, Tensor(Buffer(session, 16), kType, {4}, 4));
  EXPECT_ERROR(kInvalidArgument, Tensor(Buffer(session, 16), kType, {1}, 2));

  const Tensor matrix(session, kType, {4, 2});
  EXPECT_ERROR(kInvalidArgument, matrix.reshape({3, 3}));
  EXPECT_ERROR(kInvalidArgument, matrix.slice(3, 2));
  EXPECT_ERROR(kInvalidArgument, matrix.slice(0, 5));
  EXPECT_ERROR(kInvalidArgument, Tensor(session, kType, {}).slice(0, 1));
  EXPECT_EQ(Tensor().buffer().size(), 0U);
}

TEST_P(PinnedMemory, IsReadAndWrittenWhenTheStreamGetsThere) {
  const Client client(options());
  const PinnedBuffer source(client.session, kMiB);
  const PinnedBuffer target(client.session, kMiB);
  const Buffer device(client.session, kMiB);
  const Bytes zeros(kMiB);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Bytes late = random_bytes(kMiB, static_cast<std::uint64_t>(kind));
    std::memset(target.data(), 0, kMiB);
    Roadblock roadblock(client, client.stream, kind);
    client.stream.upload(device, source.span());
    client.stream.download(target.span(), device);
    std::memcpy(source.data(), late.data(), kMiB);
    EXPECT_TRUE(same(target.span(), zeros));
    roadblock.lift();
    client.stream.synchronize();
    EXPECT_TRUE(same(target.span(), late));
  }
}

TEST_P(PinnedMemory, CanBeUsedByKernels) {
  const Client client(options());
  const PinnedBuffer pinned(client.session, 4000);
  std::ranges::fill(pinned.span<std::uint32_t>(), 5);
  client.triple_and_add(client.stream, {pinned.data(), pinned.size()}, 1);
  client.stream.synchronize();
  EXPECT_EQ(std::ranges::count(pinned.span<std::uint32_t>(), 16U), 1000);
}

TEST_P(PinnedMemory, WaitsForQueuedWorkWhenDestroyed) {
  const Client client(options());
  const Tensor device = client.filled(1000, 0);
  Stream other(client.session);
  {
    const PinnedBuffer source(client.session, 4000);
    std::ranges::fill(source.span<std::uint32_t>(), 1);
    client.dawdle(other);
    other.upload(device, source.span());
  }
  const PinnedBuffer successor(client.session, 4000);
  std::ranges::fill(successor.span<std::uint32_t>(), 2);
  EXPECT_TRUE(holds(client.stream, device, 1));
}

TEST_P(PinnedMemory, ComesInManySizesThatDoNotOverlap) {
  const Session session(options());
  std::vector<PinnedBuffer> buffers;
  for (const std::size_t bytes : {1UL, 255UL, 4097UL, kMiB, 3UL, 20 * kMiB + 1, 64 * kKiB}) {
    const PinnedBuffer& buffer = buffers.emplace_back(session, bytes);
    ASSERT_EQ(buffer.size(), bytes);
    std::memset(buffer.data(), static_cast<int>(buffers.size()), bytes);
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Buffer device(session, buffers[i].size());
    session.stream().upload(device, buffers[i].span());
    EXPECT_TRUE(same(session.stream().download<std::byte>(device),
                     Bytes(device.size(), static_cast<std::byte>(i + 1))));
  }
  EXPECT_ERROR(kOutOfMemory, PinnedBuffer(session, kHuge));
}

TEST_P(Copies, CarryEverySizeThereAndBack) {
  const Session session(options());
  Stream& stream = session.stream();
  for (const std::size_t size : {1UL, 3UL, 8UL, 4097UL, 64 * kKiB - 1, 64 * kKiB, 64 * kKiB + 1,
                                 kMiB, 2 * kMiB + 1, 4 * kMiB, 19 * kMiB + 5}) {
    const Bytes sent = random_bytes(size, size);
    const Buffer first(session, size);
    const Buffer second(session, size);
    stream.upload(first, sent);
    stream.copy(second, first);
    EXPECT_TRUE(same(stream.download<std::byte>(second), sent));
  }
}

TEST_P(Copies, AndFillsAtRandomOffsetsMatchAModel) {
  constexpr std::size_t kHalf = 300 * kKiB;
  const Session session(options());
  Stream& stream = session.stream();
  const Buffer device(session, 2 * kHalf);
  const PinnedBuffer pinned(session, kHalf);
  std::memcpy(pinned.data(), random_bytes(kHalf, 0).data(), kHalf);
  Bytes model = random_bytes(2 * kHalf, 1);
  stream.upload(device, model);

  std::mt19937_64 random(2);
  const auto fill = [&](std::size_t at, std::size_t size, auto value) {
    at -= at % sizeof value;
    size -= size % sizeof value;
    stream.fill(device.span().subspan(at, size), value);
    for (std::size_t i = 0; i < size; i += sizeof value) {
      std::memcpy(&model[at + i], &value, sizeof value);
    }
  };
  for (int step = 0; step < 400; ++step) {
    const std::size_t scale = std::size_t{1} << (random() % 19);
    const std::size_t size = 1 + random() % scale;
    const std::size_t half = random() % 2 * kHalf;
    const std::size_t at = half + random() % (kHalf - size);
    const std::size_t from = random() % (kHalf - size);
    const DeviceSpan part = device.span().subspan(at, size);
    switch (random() % 8) {
      case 0: {
        const Bytes fresh = random_bytes(size, random());
        stream.upload(part, fresh);
        std::memcpy(&model[at], fresh.data(), size);
        break;
      }
      case 1:
        stream.upload(part, pinned.span().subspan(from, size));
        std::memcpy(&model[at], &pinned.span()[from], size);
        break;
      case 2:
        stream.copy(part, device.span().subspan(kHalf - half + from, size));
        std::memcpy(&model[at], &model[kHalf - half + from], size);
        break;
      case 3:
        fill(at, size, static_cast<std::uint8_t>(random()));
        break;
      case 4:
        fill(at, size, static_cast<std::uint16_t>(random()));
        break;
      case 5:
        fill(at, size, static_cast<std::uint32_t>(random()));
        break;
      case 6:
        fill(at, size, random());
        break;
      default:
        ASSERT_TRUE(same(stream.download<std::byte>(part), std::span(model).subspan(at, size)))
            << "step " << step;
    }
  }
  EXPECT_TRUE(same(stream.download<std::byte>(device), model));
}

TEST_P(Copies, OfUpTo64KiBTakeTheirSourceAtOnceAndDoNotWait) {
  const Client client(options());
  const Buffer device(client.session, 64 * kKiB);
  for (const auto kind : Roadblock::kKinds) {
    SCOPED_TRACE(kind);
    const Bytes sent = random_bytes(device.size(), static_cast<std::uint64_t>(kind));
    Roadblock roadblock(client, client.stream, kind);
    Bytes source = sent;
    client.stream.upload(device, source);
    std::ranges::fill(source, std::byte{0});
    roadblock.lift();
    EXPECT_TRUE(same(client.stream.download<std::byte>(device), sent));
  }
}

TEST_P(Copies, OfLargePageableMemoryKeepTheStreamsOrder) {
  const Client client(options());
  const Buffer device(client.session, 5 * kMiB);
  client.dawdle(client.stream);
  client.stream.fill(device, 1U);
  Words source(device.size() / 4, 2);
  client.stream.upload(device, source);
  std::ranges::fill(source, 0);
  client.dawdle(client.stream);
  client.triple_and_add(client.stream, device, 1);
  EXPECT_TRUE(holds(client.stream, device, 7));
}

TEST_P(Copies, WithBadArgumentsAreRefusedAndChangeNothing) {
  const Client client(options());
  Stream& stream = client.stream;
  const Tensor device = client.filled(4, 1);
  const DeviceSpan all = device.span();
  Words three(3);
  EXPECT_ERROR(kInvalidArgument, stream.upload(device, three));
  EXPECT_ERROR(kInvalidArgument, stream.download(three, device));
  EXPECT_ERROR(kInvalidArgument, stream.download<std::uint64_t>(all.subspan(0, 12)));
  EXPECT_ERROR(kInvalidArgument, stream.copy(all.subspan(0, 4), all.subspan(8, 8)));
  EXPECT_ERROR(kInvalidArgument, stream.fill(all.subspan(2, 4), 0U));
  EXPECT_ERROR(kInvalidArgument, stream.fill(all.subspan(0, 6), 0U));
  EXPECT_ERROR(kInvalidArgument, stream.fill(all.subspan(0, 12), std::array<char, 3>{}));
  EXPECT_TRUE(holds(stream, device, 1));
}

TEST_P(Copies, RefuseAddressesThatAreNotTheSessions) {
  const Client client(options());
  const Client neighbour(options());
  const Tensor own = client.filled(4, 1);
  const Tensor foreign = neighbour.filled(4, 2);
  Words host(4);
  for (const DeviceSpan bad : {DeviceSpan{nullptr, 16}, {host.data(), 16}, foreign.span()}) {
    EXPECT_ERROR(kInvalidArgument, client.stream.fill(bad, 0U));
    EXPECT_ERROR(kInvalidArgument, client.stream.copy(bad, own));
    EXPECT_ERROR(kInvalidArgument, client.stream.copy(own, bad));
    EXPECT_ERROR(kInvalidArgument, client.stream.upload(bad, host));
    EXPECT_ERROR(kInvalidArgument, client.stream.download(host, bad));
  }
  EXPECT_ERROR(kInvalidArgument, client.stream.fill(DeviceSpan{own.data(), 64 * kMiB}, 0U));
  const DeviceSpan freed = Buffer(client.session, 4 * kMiB).span();
  EXPECT_ERROR(kInvalidArgument, client.stream.fill(freed, 0U));
  EXPECT_TRUE(holds(client.stream, own, 1));
  EXPECT_TRUE(holds(neighbour.stream, foreign, 2));
}

}  // namespace
}  // namespace ctxbroker::test
