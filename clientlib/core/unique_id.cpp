#include "clientlib/core/unique_id.hpp"

#include <ifaddrs.h>
#include <net/if.h>

#include <cstdlib>
#include <memory>
#include <sstream>

#include "util/setting.hpp"

namespace ctxbroker::core {
namespace {

constexpr std::array kMagic = {'c', 't', 'x', 'b', 'c', 'o', 'm', '2'};

/// Below the ports that Linux hands out by itself and those of torchrun and NCCL, so that a port
/// that is free now stays free until a broker needs it.
constexpr std::uint16_t kFirstPort = 20000;
constexpr std::uint16_t kPorts = 8000;

/// NCCL's syntax: a list of prefixes; '^' before it excludes them, and '=' wants whole names.
bool is_chosen(std::string_view name, std::string_view choice) {
  const bool excludes = choice.starts_with('^');
  if (excludes) choice.remove_prefix(1);
  const bool whole = choice.starts_with('=');
  if (whole) choice.remove_prefix(1);
  std::istringstream list{std::string(choice)};
  for (std::string item; std::getline(list, item, ',');) {
    if (!item.empty() && (whole ? name == item : name.starts_with(item))) return !excludes;
  }
  return excludes;
}

/// Higher is more likely to be reachable from other machines; 0 is of no use.
int merit_of(const ifaddrs& interface, const ipc::Endpoint& address) {
  const std::string_view choice = util::setting("NCCL_SOCKET_IFNAME");
  const bool ipv4 = address.family == ipc::Endpoint::Family::kIpv4;
  const bool link_local = !ipv4 && address.address[0] == 0xfe;
  if (!address || link_local || (interface.ifa_flags & IFF_UP) == 0) return 0;
  if (!choice.empty() && !is_chosen(interface.ifa_name, choice)) return 0;
  const int reach = (interface.ifa_flags & IFF_LOOPBACK) != 0           ? 1
                    : is_chosen(interface.ifa_name, "docker,virbr,br-") ? 2
                                                                        : 3;
  return 2 * reach + (ipv4 ? 1 : 0);
}

ipc::Endpoint own_address() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  ipc::Endpoint best;
  int best_merit = 0;
  for (const ifaddrs* interface = first; interface != nullptr; interface = interface->ifa_next) {
    if (interface->ifa_addr == nullptr) continue;
    const ipc::Endpoint address = ipc::Endpoint::of(*interface->ifa_addr);
    if (const int merit = merit_of(*interface, address); merit > best_merit) {
      best = address;
      best_merit = merit;
    }
  }
  return best;
}

ipc::Endpoint free_endpoint(ipc::Endpoint endpoint) {
  const std::uint16_t taken = endpoint.port;
  for (int tries = 0; endpoint && tries < 100; ++tries) {
    endpoint.port = static_cast<std::uint16_t>(kFirstPort + ipc::random_token()[0] % kPorts);
    if (endpoint.port != taken && endpoint.bind()) return endpoint;
  }
  return {};
}

}  // namespace

UniqueId generate_unique_id() { return generate_unique_id(own_address()); }

UniqueId generate_unique_id(const ipc::Endpoint& address) {
  return pack_id({ipc::random_token(), free_endpoint(address)});
}

UniqueId pack_id(const IdContents& contents) {
  UniqueId id{};
  auto* next = id.data();
  for (const Bytes field : {ipc::bytes_of(kMagic), ipc::bytes_of(contents.secret),
                            ipc::bytes_of(contents.rendezvous)}) {
    next = std::ranges::copy(field, next).out;
  }
  return id;
}

IdContents unpack_id(const UniqueId& id) {
  Bytes bytes = id;
  if (ipc::take<std::array<char, 8>>(bytes) != kMagic) {
    throw Failure(Code::kInvalidValue, "this is not a communicator id that ctxbroker generated; ",
                  "every rank must run under the same release of ctxbroker");
  }
  return {ipc::take<ipc::Token>(bytes), ipc::take<ipc::Endpoint>(bytes)};
}

}  // namespace ctxbroker::core
