// Hashes whose values are the same in every build, so that they can pass between processes and
// appear in output. None resists an attacker.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace ctxbroker::util {

/// The finalizer of SplitMix64: each bit of the result depends on every bit of `value`.
[[nodiscard]] constexpr std::uint64_t mix(std::uint64_t value) {
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

/// Number `index`, from 0, of the SplitMix64 sequence that starts from `seed`.
[[nodiscard]] constexpr std::uint64_t split_mix(std::uint64_t seed, std::uint64_t index) {
  return mix(seed + (index + 1) * 0x9e3779b97f4a7c15);
}

/// The hash of a sequence that has `value` after the values that gave `hash`.
[[nodiscard]] constexpr std::uint64_t combine(std::uint64_t hash, std::uint64_t value) {
  return split_mix(hash, value);
}

/// 64-bit FNV-1a.
[[nodiscard]] constexpr std::uint64_t hash_bytes(std::span<const std::byte> bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const std::byte byte : bytes)
    hash = (hash ^ std::to_integer<std::uint64_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace ctxbroker::util
