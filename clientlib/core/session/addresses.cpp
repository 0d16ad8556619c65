#include "clientlib/core/session/addresses.hpp"

namespace ctxbroker::core {
namespace {

using ReserveInBroker = std::function<void(Address)>;
using Reserved = std::optional<ipc::AddressReservation>;

bool broker_accepts(const ReserveInBroker& reserve_in_broker, Address address) {
  try {
    reserve_in_broker(address);
    return true;
  } catch (const Failure& failure) {
    if (failure.code() != Code::kAddressTaken) throw;
    return false;
  }
}

Reserved at_random(Channel& /*channel*/, const ipc::RangeSuggest& wanted,
                   const ReserveInBroker& reserve_in_broker) {
  constexpr int kAttempts = 64;  // Under ThreadSanitizer, 256 clients fill over half the band.
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Reserved range = ipc::AddressReservation::scattered(wanted.size, wanted.alignment);
    if (!range || broker_accepts(reserve_in_broker, range->address())) return range;
  }
  return std::nullopt;
}

Reserved packed(Channel& channel, const ipc::RangeSuggest& wanted,
                const ReserveInBroker& reserve_in_broker) {
  for (ipc::RangeSuggest question = wanted; (question.after = channel.call(question)) != 0;) {
    Reserved range = ipc::AddressReservation::at(question.after, wanted.size);
    if (range && broker_accepts(reserve_in_broker, range->address())) return range;
  }
  return std::nullopt;
}

}  // namespace

ipc::AddressReservation agree_on_addresses(Channel& channel, std::uint64_t size,
                                           const ReserveInBroker& reserve_in_broker,
                                           std::uint64_t alignment) {
  std::array ways{at_random, packed};
  if (size > ipc::kMaxScatteredBytes) std::ranges::reverse(ways);
  for (const auto way : ways) {
    if (Reserved range = way(channel, {size, alignment}, reserve_in_broker))
      return std::move(*range);
  }
  throw Failure(Code::kOutOfMemory, "cannot reserve ", size >> 20, " MiB of addresses: a broker's ",
                "clients share ", ipc::kPackedBand.size() >> 40,
                " TiB for large ranges, and `ulimit -v` limits each process");
}

}  // namespace ctxbroker::core
