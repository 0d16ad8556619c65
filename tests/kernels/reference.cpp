#include "tests/kernels/reference.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace ctxbroker::kernels::test {
namespace {

using Words = std::vector<std::uint64_t>;

/// A float narrower than float32.
struct Narrow {
  int exponent_bits;
  int mantissa_bits;
  std::uint64_t largest;  ///< The code of the largest finite number.
  bool has_infinity;
  bool saturates;

  [[nodiscard]] std::uint64_t sign() const { return 1ULL << (exponent_bits + mantissa_bits); }

  /// Reads a code as a finite number, even the one after `largest`.
  [[nodiscard]] double magnitude(std::uint64_t code) const {
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const double fraction =
        static_cast<double>(code % (1U << mantissa_bits)) / (1 << mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  [[nodiscard]] double decode(std::uint64_t bits) const {
    const std::uint64_t code = bits % sign();
    if (code > largest + (has_infinity ? 1 : 0)) return std::nan("");
    const double value = code > largest ? HUGE_VAL : magnitude(code);
    return bits >= sign() ? -value : value;
  }

  /// Searches the codes for the nearest.
  [[nodiscard]] std::uint64_t encode(double value) const {
    if (std::isnan(value)) return sign() - 1;
    const double wanted = std::abs(value);
    std::uint64_t below = 0;
    std::uint64_t above = saturates ? largest : largest + 1;
    while (above - below > 1) {
      const std::uint64_t middle = (below + above) / 2;
      (magnitude(middle) <= wanted ? below : above) = middle;
    }
    const double halfway = (magnitude(below) + magnitude(above)) / 2;
    const bool up = wanted > halfway || (wanted == halfway && above % 2 == 0);
    return (up ? above : below) + (std::signbit(value) ? sign() : 0);
  }
};

Narrow narrow_format(Element element) {
  if (element == Element::kFloat16) return {5, 10, 0x7bff, true, false};
  if (element == Element::kBfloat16) return {8, 7, 0x7f7f, true, false};
  if (element == Element::kFloat8E4M3) return {4, 3, 0x7e, false, true};
  return {5, 2, 0x7b, true, true};
}

double decode(Element element, std::uint64_t bits) {
  if (element == Element::kFloat64) return std::bit_cast<double>(bits);
  if (element == Element::kFloat32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  return narrow_format(element).decode(bits);
}

template <class Real>
Real extreme(Fold fold, Real a, Real b) {
  if (a == 0 && b == 0) return std::signbit(a) == (fold == Fold::kMin) ? a : b;
  if (std::isnan(a) || std::isnan(b)) return std::isnan(a) ? b : a;
  return fold == Fold::kMin ? std::fmin(a, b) : std::fmax(a, b);
}

template <class Real>
std::uint64_t fold_floats(Element element, Fold fold, const Words& values, const Words& scales) {
  Real total = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    auto next = static_cast<Real>(decode(element, values[i]));
    if (fold == Fold::kScaledSum) next *= static_cast<Real>(decode(element, scales[i]));
    if (i == 0) {
      total = next;
    } else if (fold == Fold::kMax || fold == Fold::kMin) {
      total = extreme(fold, total, next);
    } else {
      total = fold == Fold::kProd ? total * next : total + next;
    }
  }
  if (fold != Fold::kAvg) return encode(element, total);
  const auto count = static_cast<Real>(values.size());
  if (std::isfinite(total)) return encode(element, total / count);
  constexpr int kHeadroom = 9;
  total = 0;
  for (const std::uint64_t bits : values)
    total += std::ldexp(static_cast<Real>(decode(element, bits)), -kHeadroom);
  return encode(element, std::ldexp(total / count, kHeadroom));
}

std::uint64_t fold_integers(Element element, Fold fold, const Words& values, const Words& scales) {
  __extension__ using Exact = __int128;
  const auto exact = [element](std::uint64_t bits) {
    const Exact range = Exact{1} << (8 * size_of(element));
    const bool is_signed =
        element == Element::kInt8 || element == Element::kInt32 || element == Element::kInt64;
    const Exact value = bits % range;
    return is_signed && value >= range / 2 ? value - range : value;
  };
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint64_t next = fold == Fold::kScaledSum ? values[i] * scales[i] : values[i];
    if (i == 0) {
      total = next;
    } else if (fold == Fold::kMax || fold == Fold::kMin) {
      if ((exact(next) > exact(total)) == (fold == Fold::kMax)) total = next;
    } else {
      total = fold == Fold::kProd ? total * next : total + next;
    }
  }
  return fold == Fold::kAvg ? static_cast<std::uint64_t>(exact(total) / Exact{values.size()})
                            : total;
}

std::uint64_t read(const Memory& memory, std::uint64_t offset, std::size_t bytes) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &memory[offset], bytes);
  return bits;
}

/// The fold of block `block` of the inputs.
Memory fold_block(const Collective& work, const Memory& memory, std::size_t block) {
  const std::size_t size = size_of(work.element);
  Words scales;
  for (const Input& input : work.inputs) {
    scales.push_back(input.scale_is_address ? read(memory, input.scale, size) : input.scale);
  }
  Memory result(work.count * size);
  Words values(work.inputs.size());
  for (std::size_t at = 0; at < work.count; ++at) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = read(memory, work.inputs[i].address + (block * work.count + at) * size, size);
    }
    const auto fold = !is_float(work.element)             ? fold_integers
                      : work.element == Element::kFloat64 ? fold_floats<double>
                                                          : fold_floats<float>;
    const bool copies = values.size() == 1 && work.fold != Fold::kScaledSum;
    const std::uint64_t bits = copies ? values[0] : fold(work.element, work.fold, values, scales);
    std::memcpy(&result[at * size], &bits, size);
  }
  return result;
}

}  // namespace

std::size_t size_of(Element element) {
  constexpr std::size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes[static_cast<int>(element)];
}

bool is_float(Element element) { return element >= Element::kFloat16; }

std::uint64_t encode(Element element, double value) {
  if (element == Element::kFloat64) {
    return std::isnan(value) ? 0x7fff'ffff'ffff'ffff : std::bit_cast<std::uint64_t>(value);
  }
  if (element == Element::kFloat32) {
    return std::isnan(value) ? 0x7fff'ffff
                             : std::bit_cast<std::uint32_t>(static_cast<float>(value));
  }
  return narrow_format(element).encode(value);
}

Memory expected_after(const Collective& collective, const Memory& before) {
  Memory after = before;
  const std::size_t bytes = collective.count * size_of(collective.element);
  const bool scatters = collective.pattern == Pattern::kReduceScatter;
  Memory folded;
  for (std::size_t j = 0; j < collective.outputs.size(); ++j) {
    std::uint8_t* output = &after[collective.outputs[j]];
    if (collective.pattern == Pattern::kReduce || scatters) {
      if (j == 0 || scatters) folded = fold_block(collective, before, j);
      std::memcpy(output, folded.data(), bytes);
      continue;
    }
    const std::size_t block = collective.pattern == Pattern::kAllToAll ? j : 0;
    for (std::size_t i = 0; i < collective.inputs.size(); ++i) {
      std::memcpy(output + i * bytes, &before[collective.inputs[i].address + block * bytes], bytes);
    }
  }
  return after;
}

Memory expected_after(const Fill& fill, const Memory& before) {
  Memory after = before;
  for (std::size_t at = 0; at < fill.count; ++at) {
    std::memcpy(&after[fill.address + at * fill.width], &fill.value, fill.width);
  }
  return after;
}

Memory expected_after(const BoxCopy& box, const Memory& before) {
  Memory after = before;
  for (std::size_t z = 0; z < box.depth; ++z) {
    for (std::size_t y = 0; y < box.height; ++y) {
      std::memcpy(&after[box.to.address + (z * box.to.rows + y) * box.to.pitch],
                  &before[box.from.address + (z * box.from.rows + y) * box.from.pitch], box.width);
    }
  }
  return after;
}

}  // namespace ctxbroker::kernels::test
