// Device memory that any number of sessions and queues may hold.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "broker/driver/driver.hpp"
#include "broker/memory/account.hpp"

namespace ctxbroker::broker {

/// Whole pages of device memory.
struct Pages {
  Lease charge;
  std::unique_ptr<PhysicalMemory> memory;
  std::uint64_t size;
  ipc::Token token;

  [[nodiscard]] static std::shared_ptr<const Pages> create(Driver& driver, Account& account,
                                                           std::uint64_t size) {
    return std::make_shared<Pages>(
        Pages{account.charge(size), driver.create_memory(size), size, ipc::random_token()});
  }
};

/// One allocation of device memory. The memory is not reused while anything holds the block.
struct Block {
  Address address;  ///< For the session that allocated it.
  std::uint64_t size;
  /// Other sessions map these. If null, the driver chose `address`, which is valid in every
  /// session.
  std::shared_ptr<const Pages> pages;
  std::uint64_t offset = 0;  ///< Within the pages.
  std::optional<ipc::CudaHandle> cuda_handle;
  ipc::Token token = ipc::random_token();
  Lease lease;
};
using BlockRef = std::shared_ptr<const Block>;

}  // namespace ctxbroker::broker
