#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "ipc/base/fd.hpp"

namespace boost::interprocess {
class mapped_region;  // NOLINT(readability-identifier-naming)
}  // namespace boost::interprocess

namespace ctxbroker::ipc {

/// A zero-filled memfd whose size is sealed, so that no process can shrink it under another.
[[nodiscard]] Fd create_shared_memory(const char* name, std::size_t size);

/// A mapping of such a memfd. It does not need the descriptor to stay open.
class Segment {
 public:
  /// With an `address`, replaces the pages of an AddressReservation there.
  /// Throws kProtocol unless `fd` is sealed and has `size` bytes.
  Segment(const Fd& fd, std::size_t size, std::uint64_t address = 0);
  Segment(Segment&&) noexcept;
  Segment& operator=(Segment&&) = delete;
  ~Segment();

  [[nodiscard]] void* data() const;

  /// Keeps the mapping out of forked children.
  void hide_from_children() const;

  /// For a forked child: something else may be at these addresses now, so never unmap them.
  void forget();

 private:
  std::unique_ptr<boost::interprocess::mapped_region> region_;
};

}  // namespace ctxbroker::ipc
