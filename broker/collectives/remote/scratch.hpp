#pragma once

#include <memory>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::remote {

/// The device memory and the stream that all operations between brokers use, one after another.
class Scratch {
 public:
  static constexpr std::uint64_t kScratchBytes = 32 << 20;

  explicit Scratch(Driver& driver);

  [[nodiscard]] DriverStream& stream() const { return *stream_; }
  [[nodiscard]] Address address() const { return address_; }

 private:
  Address address_ = 0;
  Lease range_;
  std::unique_ptr<PhysicalMemory> memory_;
  Lease mapping_;
  std::unique_ptr<DriverStream> stream_;
};

}  // namespace ctxbroker::broker::remote
