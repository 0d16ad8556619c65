// The results of collectives, bit for bit against a reference.
#include <algorithm>
#include <numeric>
#include <random>

#include "tests/clientlib/api/harness.hpp"
#include "tests/clientlib/api/reference.hpp"

namespace ctxbroker::test {
namespace {

enum class Operation { kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather };

constexpr std::array kOperations = {Operation::kAllReduce, Operation::kReduce,
                                    Operation::kReduceScatter, Operation::kBroadcast,
                                    Operation::kAllGather};
constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kProd, ReduceOp::kMax, ReduceOp::kMin,
                             ReduceOp::kAvg};
constexpr int kDTypeCount = static_cast<int>(DType::kFloat8E5M2) + 1;

struct Case {
  Operation operation = Operation::kAllReduce;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  std::size_t count = 0;  ///< Of the smaller of input and output.
  bool in_place = false;
  bool aligned = true;
  int root = 0;
};

std::ostream& operator<<(std::ostream& out, const Case& c) {
  return out << "operation " << static_cast<int>(c.operation) << ", op " << static_cast<int>(c.op)
             << ", " << c.count << " of " << name_of(c.dtype) << (c.in_place ? ", in place" : "")
             << (c.aligned ? "" : ", misaligned") << ", root " << c.root;
}

/// One rank's input and output as slices of one tensor, so that a stray write shows.
struct Operands {
  Tensor arena;
  Tensor input;
  Tensor output;
  Bytes expected;  ///< What the arena should hold.

  void expect(const Tensor& part, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, expected.begin() + (part.data<std::byte>() - arena.data<std::byte>()));
  }
};

Operands lay_out(const Session& session, const Case& c, std::size_t rank, std::size_t size,
                 std::mt19937_64& random) {
  const std::size_t inputs = c.count * (c.operation == Operation::kReduceScatter ? size : 1);
  const std::size_t outputs = c.count * (c.operation == Operation::kAllGather ? size : 1);
  const auto start_after = [&](std::size_t end) {
    return end / 16 * 16 + 32 + (c.aligned ? 0 : random() % 16);
  };
  std::size_t input_at = start_after(0);
  std::size_t output_at = start_after(input_at + inputs);
  if (c.in_place || c.operation == Operation::kBroadcast) {
    output_at = input_at + (inputs > outputs ? rank * c.count : 0);
    input_at += outputs > inputs ? rank * c.count : 0;
  }
  const Tensor arena(session, c.dtype, {std::max(input_at + inputs, output_at + outputs) + 16});
  return {arena, arena.slice(input_at, input_at + inputs),
          arena.slice(output_at, output_at + outputs), random_bytes(arena.span().size, random())};
}

void enqueue(const Case& c, Rank& rank, const Operands& operands) {
  const Tensor& input = operands.input;
  const Tensor& output = operands.output;
  switch (c.operation) {
    case Operation::kAllReduce:
      return rank->all_reduce(input, output, c.op, rank.stream);
    case Operation::kReduce:
      // Some of the other ranks pass an output, which must stay untouched.
      return rank->reduce(input, (rank->rank() - c.root) % 2 == 0 ? output : Tensor(), c.op, c.root,
                          rank.stream);
    case Operation::kReduceScatter:
      return rank->reduce_scatter(input, output, c.op, rank.stream);
    case Operation::kBroadcast:
      return rank->broadcast(input, c.root, rank.stream);
    case Operation::kAllGather:
      return rank->all_gather(input, output, rank.stream);
  }
}

/// All that the operation produces, before each rank takes its share.
Bytes result_of(const Case& c, const std::vector<Bytes>& inputs) {
  if (c.operation == Operation::kBroadcast) return inputs[c.root];
  if (c.operation != Operation::kAllGather) return reduced(c.dtype, c.op, inputs);
  Bytes all;
  for (const Bytes& input : inputs) all.insert(all.end(), input.begin(), input.end());
  return all;
}

testing::AssertionResult matches_reference(const Session& session, std::vector<Rank>& ranks,
                                           const Case& c, std::mt19937_64& random) {
  std::vector<Operands> operands;
  std::vector<Bytes> inputs;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    Operands& own = operands.emplace_back(lay_out(session, c, i, ranks.size(), random));
    own.expect(own.input,
               inputs.emplace_back(random_elements(c.dtype, c.op, own.input.count(), random)));
    ranks[i].stream.upload(own.arena, own.expected);
  }
  std::vector<std::size_t> arrivals(ranks.size());
  std::iota(arrivals.begin(), arrivals.end(), 0);
  std::shuffle(arrivals.begin(), arrivals.end(), random);
  for (const std::size_t i : arrivals) enqueue(c, ranks[i], operands[i]);

  const Bytes result = result_of(c, inputs);
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    Operands& own = operands[i];
    const std::size_t bytes = own.output.span().size;
    const std::size_t share = c.operation == Operation::kReduceScatter ? i * bytes : 0;
    if (c.operation != Operation::kReduce || ranks[i]->rank() == c.root) {
      own.expect(own.output, std::span(result).subspan(share, bytes));
    }
    auto verdict = same(ranks[i].stream.download<std::byte>(own.arena), own.expected);
    if (!verdict) return verdict << " on rank " << i << " of " << ranks.size() << "; " << c;
  }
  return testing::AssertionSuccess();
}

class Collectives : public EveryDriver {};
CTXBROKER_ON_EVERY_DRIVER(Collectives);

TEST_P(Collectives, AreRightForEveryOperationTypeAndOp) {
  const Session session(options());
  std::vector<Rank> ranks = make_ranks(session, 3);
  std::mt19937_64 random(1);
  for (const Operation operation : kOperations) {
    for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
      for (const ReduceOp op : kOps) {
        const Case c{operation,
                     static_cast<DType>(dtype),
                     op,
                     100 + random() % 50,
                     random() % 2 == 0,
                     random() % 2 == 0,
                     static_cast<int>(random() % 3)};
        ASSERT_TRUE(matches_reference(session, ranks, c, random));
      }
    }
  }
}

TEST_P(Collectives, AreRightForRaggedCountsAtAnyAlignmentInPlaceOrNot) {
  const Session session(options());
  std::vector<Rank> ranks = make_ranks(session, 4);
  std::mt19937_64 random(2);
  for (const Operation operation : kOperations) {
    for (const std::size_t count : {0, 1, 2, 3, 7, 15, 16, 17, 255, 1024, 4099}) {
      for (int layout = 0; layout < 4; ++layout) {
        const Case c{operation,
                     static_cast<DType>(random() % kDTypeCount),
                     kOps[random() % kOps.size()],
                     count,
                     layout % 2 == 0,
                     layout / 2 == 0,
                     static_cast<int>(random() % 4)};
        ASSERT_TRUE(matches_reference(session, ranks, c, random));
      }
    }
  }
}

TEST_P(Collectives, AreRightForMegabytes) {
  const Session session(options());
  std::vector<Rank> ranks = make_ranks(session, 2);
  std::mt19937_64 random(3);
  for (const Operation operation : kOperations) {
    const Case c{.operation = operation,
                 .dtype = DType::kInt64,
                 .count = 300'007,
                 .in_place = true,
                 .aligned = operation == Operation::kAllReduce};
    ASSERT_TRUE(matches_reference(session, ranks, c, random));
  }
}

TEST_P(Collectives, AreRightForOneTo256Ranks) {
  const Session session(options());
  std::mt19937_64 random(4);
  for (const int size : {1, 2, 5, 8, 9, 33, Communicator::kMaxRanks}) {
    std::vector<Rank> ranks = make_ranks(session, size);
    for (const Operation operation : kOperations) {
      for (const bool in_place : {false, true}) {
        const Case c{.operation = operation,
                     .count = size > 100 ? 5U : 37U,
                     .in_place = in_place,
                     .aligned = random() % 2 == 0,
                     .root = size - 1};
        ASSERT_TRUE(matches_reference(session, ranks, c, random));
      }
    }
  }
}

TEST_P(Collectives, SendEveryTypeBetweenMisalignedSlices) {
  const Session session(options());
  std::vector<Rank> ranks = make_ranks(session, 2);
  std::mt19937_64 random(5);
  for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
    for (const std::size_t count : {0, 1, 1001}) {
      const Case c{.dtype = static_cast<DType>(dtype), .count = count, .aligned = false};
      Operands operands = lay_out(session, c, 0, 2, random);
      const Bytes message = random_bytes(operands.input.span().size, random());
      operands.expect(operands.input, message);
      ranks[0].stream.upload(operands.arena, operands.expected);
      ranks[0]->send(operands.input, 1, ranks[0].stream);
      ranks[1]->receive(operands.output, 0, ranks[1].stream);
      operands.expect(operands.output, message);
      ASSERT_TRUE(same(ranks[1].stream.download<std::byte>(operands.arena), operands.expected))
          << c;
    }
  }
}

}  // namespace
}  // namespace ctxbroker::test
