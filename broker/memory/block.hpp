// Device memory that any number of sessions and queues may hold.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "broker/driver.hpp"

namespace ctxbroker::broker {

/// Counts the bytes of device memory that a session or the broker has. Thread-safe.
class Account : public std::enable_shared_from_this<Account> {
 public:
  explicit Account(std::shared_ptr<Account> parent = nullptr) : parent_(std::move(parent)) {}

  /// Counts `size` here and in the parent until the lease ends.
  [[nodiscard]] Lease charge(std::uint64_t size) {
    bytes_ += size;
    return make_lease(
        [self = shared_from_this(), size, above = parent_ ? parent_->charge(size) : nullptr] {
          self->bytes_ -= size;
        });
  }
  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<Account> parent_;
  std::atomic<std::uint64_t> bytes_ = 0;
};

/// Whole pages of device memory.
struct Pages {
  Lease charge;
  std::unique_ptr<PhysicalMemory> memory;
  std::uint64_t size;
  ipc::Token token;

  [[nodiscard]] static std::shared_ptr<const Pages> create(Driver& driver, Account& account,
                                                           std::uint64_t size) {
    std::unique_ptr<PhysicalMemory> memory = driver.create_memory(size);
    return std::make_shared<Pages>(
        Pages{account.charge(size), std::move(memory), size, ipc::random_token()});
  }
};

/// What one allocation gave. Its memory is not reused while anything holds the block.
struct Block {
  Address address;  ///< For the session that allocated it.
  std::uint64_t size;
  /// Other sessions map these. If null, the driver chose `address`, and it serves them all.
  std::shared_ptr<const Pages> pages;
  std::uint64_t offset = 0;  ///< Within the pages.
  std::optional<ipc::CudaHandle> cuda_handle;
  ipc::Token token = ipc::random_token();
  Lease lease;
};
using BlockRef = std::shared_ptr<const Block>;

}  // namespace ctxbroker::broker
