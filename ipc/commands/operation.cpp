#include "ipc/commands/operation.hpp"

#include <tuple>

#include "ipc/memory/address_space.hpp"

namespace ctxbroker::ipc {
namespace {

struct ElementTraits {
  std::string_view name;
  std::uint64_t size;
};
constexpr auto kElements = std::to_array<ElementTraits>({{"int8", 1},
                                                         {"uint8", 1},
                                                         {"int32", 4},
                                                         {"uint32", 4},
                                                         {"int64", 8},
                                                         {"uint64", 8},
                                                         {"float16", 2},
                                                         {"float32", 4},
                                                         {"float64", 8},
                                                         {"bfloat16", 2},
                                                         {"float8_e4m3", 1},
                                                         {"float8_e5m2", 1}});

constexpr auto kFolds = std::to_array<std::string_view>(
    {"sum", "product", "max", "min", "average", "pre-multiplied sum"});

/// How many blocks of `count` elements a rank has on one side.
enum class Blocks { kNone, kOne, kAll };

struct KindTraits {
  std::string_view name;
  bool folds;
  bool rooted;
  Blocks root_input, root_output, input, output;
};
using enum Blocks;
constexpr auto kKinds = std::to_array<KindTraits>({
    {"all-reduce", true, false, kOne, kOne, kOne, kOne},
    {"broadcast", false, true, kOne, kOne, kNone, kOne},
    {"reduce", true, true, kOne, kOne, kOne, kNone},
    {"all-gather", false, false, kOne, kAll, kOne, kAll},
    {"reduce-scatter", true, false, kAll, kOne, kAll, kOne},
    {"barrier", false, false, kNone, kNone, kNone, kNone},
    {"send", false, false, kOne, kNone, kOne, kNone},
    {"receive", false, false, kNone, kOne, kNone, kOne},
    {"all-to-all", false, false, kAll, kAll, kAll, kAll},
    {"gather", false, true, kOne, kAll, kOne, kNone},
    {"scatter", false, true, kAll, kOne, kNone, kOne},
});

template <class Table, class Number>
const auto& look_up(const Table& table, Number number, std::string_view what) {
  const auto index = static_cast<std::size_t>(number);
  if (index >= table.size()) throw Failure(Code::kInvalidValue, "there is no ", what, ' ', index);
  return table[index];
}

const KindTraits& traits_of(const Operation& operation) {
  return look_up(kKinds, operation.kind, "operation");
}

}  // namespace

std::uint64_t element_size(std::uint8_t element) {
  return look_up(kElements, element, "dtype").size;
}

std::string_view element_name(std::uint8_t element) {
  return look_up(kElements, element, "dtype").name;
}

Footprint check_operation(const Operation& operation, std::uint32_t rank, std::uint32_t size) {
  const KindTraits& kind = traits_of(operation);
  const std::uint64_t element = element_size(operation.element);
  if (kind.folds) look_up(kFolds, operation.fold, "reduction");
  if ((kind.rooted || is_point_to_point(operation)) && operation.peer >= size) {
    throw Failure(Code::kInvalidValue, "the ", kind.rooted ? "root" : "peer", " of a ", kind.name,
                  " is ", static_cast<std::int32_t>(operation.peer), "; use 0 to ", size - 1);
  }
  if (operation.count > kMaxRangeBytes) {
    throw Failure(Code::kInvalidValue, "no buffer holds ", operation.count, " elements");
  }
  const auto bytes = [&](Blocks blocks, Address address) -> std::uint64_t {
    if (blocks == kNone) return 0;
    if (kind.folds && address % element != 0) {
      throw Failure(Code::kInvalidValue, hex(address), " is not aligned for ",
                    element_name(operation.element));
    }
    return operation.count * element * (blocks == kAll ? size : 1);
  };
  const bool root = operation.peer == rank;
  const bool reads_scale =
      kind.folds && operation.fold == kScaledSum && operation.scale_is_address != 0;
  if (reads_scale) std::ignore = bytes(kOne, operation.scale);
  return {bytes(root ? kind.root_input : kind.input, operation.input),
          bytes(root ? kind.root_output : kind.output, operation.output),
          reads_scale ? element : 0};
}

bool agree(const Operation& first, const Operation& second) {
  const KindTraits& kind = traits_of(first);
  if (!is_point_to_point(first) && first.kind != second.kind) return false;
  if (kind.folds && first.fold != second.fold) return false;
  if (kind.rooted && first.peer != second.peer) return false;
  if (!kind.folds && (first.fold == kAsBytes || second.fold == kAsBytes)) {
    return first.count * element_size(first.element) == second.count * element_size(second.element);
  }
  return first.count == second.count && first.element == second.element;
}

std::string name_ranks(const std::vector<bool>& named) {
  constexpr std::size_t kListed = 16;
  std::string names;
  std::size_t count = 0;
  for (std::size_t rank = 0; rank < named.size(); ++rank) {
    if (named[rank] && ++count <= kListed) names += text(count > 1 ? ", " : "", rank);
  }
  if (count > kListed) names += text(" and ", count - kListed, " more");
  return count == 0 ? "" : text(count == 1 ? "rank " : "ranks ", names);
}

std::string_view kind_name(const Operation& operation) { return traits_of(operation).name; }

std::string describe(const Operation& operation) {
  const KindTraits& kind = traits_of(operation);
  std::string words(kind.name);
  if (operation.kind == OperationKind::kBarrier) return words;
  if (kind.folds) words += text(" (", look_up(kFolds, operation.fold, "reduction"), ')');
  words += text(" of ", operation.count, ' ', element_name(operation.element));
  return kind.rooted ? text(words, " with root ", operation.peer) : words;
}

}  // namespace ctxbroker::ipc
