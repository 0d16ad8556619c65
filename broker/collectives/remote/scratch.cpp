#include "broker/collectives/remote/scratch.hpp"

#include "ipc/memory/address_space.hpp"

namespace ctxbroker::broker::remote {

Scratch::Scratch(Driver& driver) {
  constexpr std::uint64_t kReserved = ipc::round_up(kScratchBytes, ipc::kRangeStep);
  for (int tries = 1; !range_; ++tries) {
    address_ = ipc::AddressReservation::anywhere(kReserved, ipc::kRangeStep).address();
    try {
      range_ = driver.reserve(address_, kReserved);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kAddressTaken || tries == 16) throw;
    }
  }
  memory_ = driver.create_memory(kScratchBytes);
  mapping_ = memory_->map(address_);
  // Other GPUs spin while this one's share waits for its turn.
  stream_ = driver.create_stream(driver.device().greatest_priority);
}

}  // namespace ctxbroker::broker::remote
