#include "tests/clientlib/api/harness.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include "test_kernels.hpp"

namespace ctxbroker::test {
namespace {

/// The words that the gate kernel watches and sets.
enum class Flag { kOpen, kStarted, kGaveUp };

std::atomic_ref<std::uint32_t> flag(const PinnedBuffer& flags, Flag which) {
  return std::atomic_ref(flags.data<std::uint32_t>()[static_cast<int>(which)]);
}

}  // namespace

Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  Bytes bytes(size);
  for (std::size_t i = 0; i < size; i += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[i], &word, std::min(sizeof word, size - i));
  }
  return bytes;
}

testing::AssertionResult same(std::span<const std::byte> actual,
                              std::span<const std::byte> expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " bytes, not " << expected.size();
  }
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) {
    return testing::AssertionSuccess();
  }
  const auto [got, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin());
  return testing::AssertionFailure()
         << "byte " << got - actual.begin() << " of " << actual.size() << " is "
         << static_cast<int>(*got) << ", not " << static_cast<int>(*wanted);
}

testing::AssertionResult holds(Stream& stream, DeviceSpan memory, std::uint32_t value) {
  const Words words = stream.download<std::uint32_t>(memory);
  if (words.empty()) return testing::AssertionFailure() << "the memory is empty";
  for (std::size_t i = 0; i < words.size(); ++i) {
    if (words[i] == value) continue;
    return testing::AssertionFailure()
           << "word " << i << " of " << words.size() << " is " << words[i] << ", not " << value;
  }
  return testing::AssertionSuccess();
}

Tensor filled(const Session& session, Stream& stream, std::size_t count, std::uint32_t value) {
  Tensor tensor(session, DType::kUint32, {count});
  stream.fill(tensor, value);
  return tensor;
}

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(count));
  for (int i = 0; i < count; ++i) {
    threads.emplace_back([&body, i] {
      try {
        body(i);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "thread " << i << ": " << error.what();
      }
    });
  }
}

Client::Client(const SessionOptions& options)
    : session(options),
      stream(session.stream()),
      module(session, test_kernels()),
      triple_and_add_kernel(module.kernel("triple_and_add")),
      dawdle_kernel(module.kernel("dawdle")),
      gate_kernel(module.kernel("gate")) {
  const PinnedBuffer first_pinned(session, 1);
  (void)stream.download<std::byte>(module.global("counter"));
}

Tensor Client::filled(std::size_t count, std::uint32_t value) const {
  Tensor tensor = test::filled(session, stream, count, value);
  stream.synchronize();
  return tensor;
}

void Client::triple_and_add(Stream& on, DeviceSpan memory, std::uint32_t add) const {
  const std::size_t count = memory.size / sizeof(std::uint32_t);
  on.launch(triple_and_add_kernel, LaunchConfig::over(count), memory, count, add);
}

void Client::dawdle(Stream& on) const { on.launch(dawdle_kernel, {}, 200U); }

std::vector<Rank> make_ranks(const Session& session, int size) {
  std::vector<Rank> ranks;
  ranks.reserve(static_cast<std::size_t>(size));
  for (int i = 0; i < size; ++i) ranks.push_back({Stream(session), std::nullopt});
  const CommunicatorId id = CommunicatorId::generate();
  in_threads(size, [&](int i) { ranks[i].communicator.emplace(session, id, i, size, kPatience); });
  return ranks;
}

Roadblock::Roadblock(const Client& client, Stream& stream, Kind kind) {
  if (kind == Kind::kCollective) {
    token_ = Tensor(client.session, DType::kUint8, {2});
    ranks_ = make_ranks(client.session, 2);
    ranks_[0]->receive(token_.slice(0, 1), 1, stream);
    return;
  }
  flags_ = PinnedBuffer(client.session, 3 * sizeof(std::uint32_t));
  std::memset(flags_.data(), 0, flags_.size());
  stream.launch(client.gate_kernel, {}, flags_);
  EXPECT_TRUE(eventually([&] { return flag(flags_, Flag::kStarted) != 0; }));
}

Roadblock::~Roadblock() { EXPECT_NO_THROW(lift()); }

void Roadblock::lift() {
  if (std::exchange(lifted_, true)) return;
  if (ranks_.empty()) {
    EXPECT_EQ(flag(flags_, Flag::kGaveUp).load(), 0U) << "something waited for a blocked stream";
    flag(flags_, Flag::kOpen) = 1;
  } else {
    ranks_[1]->send(token_.slice(1, 2), 0, ranks_[1].stream);
  }
}

std::ostream& operator<<(std::ostream& out, Roadblock::Kind kind) {
  return out << (kind == Roadblock::Kind::kKernel ? "behind a kernel" : "behind a collective");
}

bool sessions_become(const Session& session, std::size_t count) {
  return eventually([&] { return session.memory().sessions == count; });
}

bool broker_memory_becomes(const Session& session, std::size_t bytes) {
  return eventually([&] { return session.memory().broker == bytes; });
}

}  // namespace ctxbroker::test
