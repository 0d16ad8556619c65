// Addresses that mean the same in a client and in its brokers.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>

namespace ctxbroker::ipc {

/// Device memory is mapped, and address ranges are aligned, in pages of this size.
inline constexpr std::uint64_t kPageBytes = 2 << 20;

/// The driver ignores the address that it is asked for if the range is small or poorly aligned.
inline constexpr std::uint64_t kRangeStep = 1 << 30;

/// The largest allocation or range.
inline constexpr std::uint64_t kMaxRangeBytes = 1ULL << 42;

/// Whether these are whole pages that a process could map.
[[nodiscard]] bool is_page_range(std::uint64_t address, std::uint64_t size);

/// Inaccessible pages that keep anything else in this process from being mapped there.
class AddressReservation {
 public:
  /// Returns nothing if some of the addresses are in use.
  [[nodiscard]] static std::optional<AddressReservation> at(std::uint64_t address,
                                                            std::uint64_t size);

  /// Picks addresses at random, far from the heap and the libraries, so that the same ones are
  /// most likely free in a broker. Throws kOutOfMemory.
  [[nodiscard]] static AddressReservation anywhere(std::uint64_t size,
                                                   std::uint64_t alignment = kPageBytes);

  AddressReservation(AddressReservation&& from) noexcept
      : address_(from.address_), size_(std::exchange(from.size_, 0)) {}
  AddressReservation& operator=(AddressReservation&&) = delete;
  ~AddressReservation();

  [[nodiscard]] std::uint64_t address() const { return address_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Call when a mapping with another owner has replaced the pages.
  void hand_over() { size_ = 0; }

 private:
  AddressReservation(std::uint64_t address, std::uint64_t size) : address_(address), size_(size) {}

  std::uint64_t address_;
  std::uint64_t size_;
};

}  // namespace ctxbroker::ipc
