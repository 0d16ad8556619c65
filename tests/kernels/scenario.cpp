#include "tests/kernels/scenario.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <sstream>

namespace ctxbroker::kernels::test {
namespace {

constexpr int kElements = 12;
constexpr int kFolds = 6;
constexpr std::array kPatterns{Pattern::kReduce, Pattern::kReduceScatter, Pattern::kGather,
                               Pattern::kAllToAll};

/// Where buffers start, relative to a multiple of 16 bytes.
enum class Alignment : std::uint8_t { kAligned, kSameOffset, kOneStray, kRandom };
constexpr int kAlignments = 4;

struct Recipe {
  Pattern pattern = Pattern::kReduce;
  Element element = Element::kUint8;
  Fold fold = Fold::kSum;
  std::size_t inputs = 1;
  std::size_t outputs = 1;
  std::size_t count = 1;
  Alignment alignment = Alignment::kAligned;
  bool in_place = false;
};

bool reduces(Pattern pattern) {
  return pattern == Pattern::kReduce || pattern == Pattern::kReduceScatter;
}

std::string describe(const Recipe& recipe) {
  std::ostringstream text;
  text << "pattern " << static_cast<int>(recipe.pattern) << ", element "
       << static_cast<int>(recipe.element) << ", fold " << static_cast<int>(recipe.fold) << ", "
       << recipe.inputs << " inputs, " << recipe.outputs << " outputs, count " << recipe.count
       << ", alignment " << static_cast<int>(recipe.alignment)
       << (recipe.in_place ? ", in place" : "");
  return text.str();
}

class Generator {
 public:
  explicit Generator(std::uint64_t seed) : random_(seed) {}

  std::uint64_t bits() { return random_(); }
  std::size_t below(std::size_t limit) { return random_() % limit; }

  /// Grows `memory` by `bytes` at `offset` past a multiple of 16, between guards. All is random.
  std::uint64_t allocate(Memory& memory, std::size_t bytes, std::size_t offset) {
    constexpr std::size_t kGuard = 32;
    const std::size_t start = memory.size();
    memory.resize(start + kGuard + (offset + bytes + 15) / 16 * 16 + kGuard);
    for (std::size_t at = start; at < memory.size(); at += 8) {
      const std::uint64_t word = bits();
      std::memcpy(&memory[at], &word, 8);
    }
    return start + kGuard + offset;
  }

  Scenario<Collective> make(const Recipe& recipe) {
    Scenario<Collective> scenario{describe(recipe),
                                  {recipe.pattern, recipe.element, recipe.fold, recipe.count}};
    lay_out(recipe, scenario);
    if (!reduces(recipe.pattern)) return scenario;

    // Random bits alone would nearly always fold to a NaN, or to the largest input.
    const Palette palette = below(4) == 0 ? awkward(recipe.element) : ordinary(recipe.element);
    const std::size_t size = size_of(recipe.element);
    const std::size_t count = recipe.count * input_blocks(recipe);
    for (Input& input : scenario.work.inputs) {
      for (std::size_t at = 0; at < count; ++at) {
        std::memcpy(&scenario.memory[input.address + at * size], &pick(palette), size);
      }
      if (recipe.fold == Fold::kScaledSum) give_scale(input, pick(palette), size, scenario.memory);
    }
    return scenario;
  }

 private:
  using Palette = std::vector<std::uint64_t>;

  static std::size_t input_blocks(const Recipe& recipe) {
    const bool scatters =
        recipe.pattern == Pattern::kReduceScatter || recipe.pattern == Pattern::kAllToAll;
    return scatters ? recipe.outputs : 1;
  }

  /// In place, a rank's input and output share one buffer, as they do in NCCL.
  void lay_out(const Recipe& recipe, Scenario<Collective>& scenario) {
    const std::size_t size = size_of(recipe.element);
    const std::size_t block = recipe.count * size;
    const std::size_t input_bytes = block * input_blocks(recipe);
    const std::size_t output_bytes = block * (reduces(recipe.pattern) ? 1 : recipe.inputs);
    const std::size_t usual = recipe.alignment == Alignment::kAligned ? 0 : below(16 / size);
    const std::size_t stray = below(recipe.inputs + recipe.outputs);
    std::size_t made = 0;
    const auto buffer = [&](std::size_t bytes) {
      const bool random = recipe.alignment == Alignment::kRandom ||
                          (recipe.alignment == Alignment::kOneStray && made++ == stray);
      return allocate(scenario.memory, bytes, (random ? below(16 / size) : usual) * size);
    };

    Collective& work = scenario.work;
    for (std::size_t rank = 0; rank < std::max(recipe.inputs, recipe.outputs); ++rank) {
      if (recipe.in_place && rank < std::min(recipe.inputs, recipe.outputs)) {
        const std::uint64_t both = buffer(std::max(input_bytes, output_bytes));
        const std::uint64_t own_block = both + rank * block;
        work.inputs.push_back({recipe.pattern == Pattern::kGather ? own_block : both});
        work.outputs.push_back(recipe.pattern == Pattern::kReduceScatter ? own_block : both);
        continue;
      }
      if (rank < recipe.inputs) work.inputs.push_back({buffer(input_bytes)});
      if (rank < recipe.outputs) work.outputs.push_back(buffer(output_bytes));
    }
  }

  void give_scale(Input& input, std::uint64_t scale, std::size_t size, Memory& memory) {
    input.scale = scale;
    input.scale_is_address = below(2) == 0;
    if (!input.scale_is_address) return;
    input.scale = allocate(memory, size, below(16 / size) * size);
    std::memcpy(&memory[input.scale], &scale, size);
  }

  const std::uint64_t& pick(const Palette& palette) { return palette[below(palette.size())]; }

  /// Floats near 1 and -1 whose sums and products round, or odd integers, whose products last.
  Palette ordinary(Element element) {
    Palette palette(64);
    for (std::uint64_t& value : palette) {
      const double magnitude = std::exp2(std::ldexp(static_cast<double>(bits()), -63) - 1);
      value =
          is_float(element) ? encode(element, below(2) == 0 ? magnitude : -magnitude) : bits() | 1;
    }
    return palette;
  }

  /// Zeros, subnormals, extremes, infinities, NaNs and a few random bits, with either sign.
  Palette awkward(Element element) {
    const std::uint64_t sign = 1ULL << (8 * size_of(element) - 1);
    const std::uint64_t huge = is_float(element) ? encode(element, HUGE_VAL) : sign - 2;
    Palette palette;
    for (const std::uint64_t magnitude :
         Palette{0, 0, 1, 3, huge - 1, huge, huge + 1, sign - 1, below(sign), below(sign)}) {
      palette.insert(palette.end(), {magnitude, magnitude | sign});
    }
    return palette;
  }

  std::mt19937_64 random_;
};

template <class Work>
void offer(const Check<Work>& check, const Scenario<Work>& scenario) {
  if (testing::Test::HasFailure()) return;
  SCOPED_TRACE(scenario.name);
  check(scenario);
}

}  // namespace

void for_each_small_world(const Check<Collective>& check) {
  Generator generator(1);
  for (const Pattern pattern : kPatterns) {
    for (int kind = 0; kind < kElements * kFolds; ++kind) {
      for (int layout = 0; layout < 2 * kAlignments; ++layout) {
        const std::size_t inputs = 1 + generator.below(9);
        const std::size_t outputs = generator.below(2) == 0 ? inputs : 1 + generator.below(9);
        // Blocks of a multiple of 16 elements keep the alignment of their buffer.
        const std::size_t count =
            generator.below(3) == 0 ? 16 * (1 + generator.below(4)) : 1 + generator.below(100);
        offer(check, generator.make({pattern, static_cast<Element>(kind / kFolds),
                                     static_cast<Fold>(kind % kFolds), inputs, outputs, count,
                                     static_cast<Alignment>(layout / 2), layout % 2 == 1}));
      }
    }
  }
}

void for_each_large_world(const Check<Collective>& check) {
  constexpr std::size_t kWorlds[][2] = {{21, 21}, {22, 21}, {32, 32}, {33, 32},  {65, 65},
                                        {1, 256}, {256, 1}, {129, 3}, {256, 256}};
  Generator generator(2);
  for (const auto& [inputs, outputs] : kWorlds) {
    const auto offer_world = [&](Recipe recipe) {
      recipe.alignment = static_cast<Alignment>(generator.below(kAlignments));
      recipe.count = 1 + generator.below(48 / size_of(recipe.element));
      offer(check, generator.make(recipe));
    };
    for (int kind = 0; kind < kElements * kFolds; ++kind) {
      offer_world({.element = static_cast<Element>(kind / kFolds),
                   .fold = static_cast<Fold>(kind % kFolds),
                   .inputs = inputs,
                   .outputs = outputs,
                   .in_place = generator.below(2) == 0});
    }
    for (const Pattern pattern : {Pattern::kReduceScatter, Pattern::kGather, Pattern::kAllToAll}) {
      for (const bool in_place : {false, true}) {
        offer_world({.pattern = pattern,
                     .element = Element::kFloat32,
                     .fold = in_place ? Fold::kScaledSum : Fold::kAvg,
                     .inputs = inputs,
                     .outputs = outputs,
                     .in_place = in_place});
      }
    }
  }
}

void for_each_long_buffer(const Check<Collective>& check) {
  Generator generator(3);
  for (const Pattern pattern : kPatterns) {
    for (const Element element : {Element::kUint8, Element::kBfloat16, Element::kFloat32}) {
      for (int alignment = 0; alignment < kAlignments; ++alignment) {
        const std::size_t bytes = (reduces(pattern) ? 14'000 : 100'000) + generator.below(4'000);
        offer(check, generator.make({pattern, element, Fold::kSum, 3, 3, bytes / size_of(element),
                                     static_cast<Alignment>(alignment), generator.below(2) == 0}));
      }
    }
  }
}

void for_each_narrow_float(const Check<Collective>& check) {
  constexpr std::size_t kCount = 1 << 16;
  Generator generator(4);
  for (const Element element :
       {Element::kFloat16, Element::kBfloat16, Element::kFloat8E4M3, Element::kFloat8E5M2}) {
    for (const Fold fold : {Fold::kSum, Fold::kProd, Fold::kMax, Fold::kAvg}) {
      Scenario<Collective> scenario =
          generator.make({Pattern::kReduce, element, fold, 2, 1, kCount});
      const std::size_t size = size_of(element);
      for (std::size_t at = 0; at < kCount; ++at) {
        const std::uint64_t other = size == 1 ? at >> 8 : generator.bits();
        std::memcpy(&scenario.memory[scenario.work.inputs[0].address + at * size], &at, size);
        std::memcpy(&scenario.memory[scenario.work.inputs[1].address + at * size], &other, size);
      }
      offer(check, scenario);
    }
  }
}

void for_each_fill(const Check<Fill>& check) {
  Generator generator(5);
  for (const std::uint32_t width : {1, 2, 4, 8}) {
    for (std::size_t offset = 0; offset < 16; offset += width) {
      for (const std::size_t count : {1, 2, 3, 7, 15, 16, 17, 33, 1000, 40'001}) {
        Scenario<Fill> scenario{"width " + std::to_string(width) + ", offset " +
                                std::to_string(offset) + ", count " + std::to_string(count)};
        const std::uint64_t address = generator.allocate(scenario.memory, count * width, offset);
        scenario.work = {address, count, generator.bits(), width};
        offer(check, scenario);
      }
    }
  }
}

void for_each_box(const Check<BoxCopy>& check) {
  Generator generator(6);
  for (const std::uint64_t width : {1, 3, 4, 16, 17, 64, 5001}) {
    for (int round = 0; round < 24; ++round) {
      Scenario<BoxCopy> scenario{"width " + std::to_string(width) + ", round " +
                                 std::to_string(round)};
      BoxCopy& box = scenario.work;
      box = {.width = width, .height = 1 + generator.bits() % 5, .depth = 1 + generator.bits() % 3};
      for (BoxCopy::End* const end : {&box.to, &box.from}) {
        end->pitch = width + generator.bits() % 20;
        end->rows = box.height + generator.bits() % 3;
        end->address = generator.allocate(scenario.memory, end->pitch * end->rows * box.depth,
                                          generator.bits() % 16);
      }
      offer(check, scenario);
    }
  }
}

Collective placed_at(std::uint64_t base, Collective collective) {
  for (Input& input : collective.inputs) {
    input.address += base;
    if (input.scale_is_address) input.scale += base;
  }
  for (std::uint64_t& output : collective.outputs) output += base;
  return collective;
}

Fill placed_at(std::uint64_t base, Fill fill) {
  fill.address += base;
  return fill;
}

BoxCopy placed_at(std::uint64_t base, BoxCopy box) {
  box.to.address += base;
  box.from.address += base;
  return box;
}

testing::AssertionResult same_bytes(const Memory& actual, const Memory& expected) {
  if (actual == expected) return testing::AssertionSuccess();
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  const auto [got, wanted] = std::ranges::mismatch(actual, expected);
  return testing::AssertionFailure()
         << "byte " << got - actual.begin() << " is " << int{*got} << ", not " << int{*wanted};
}

}  // namespace ctxbroker::kernels::test
