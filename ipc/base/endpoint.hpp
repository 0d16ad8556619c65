// TCP addresses, in a form that travels between processes and machines.
#pragma once

#include <sys/socket.h>

#include <array>
#include <compare>
#include <cstdint>
#include <string>

#include "ipc/base/fd.hpp"

namespace ctxbroker::ipc {

struct Endpoint {
  /// Any other value means that there is no address.
  enum class Family : std::uint16_t { kNone = 0, kIpv4 = 0x3476, kIpv6 = 0x3676 };

  Family family = Family::kNone;
  std::uint16_t port = 0;
  std::array<std::uint8_t, 16> address{};

  /// Empty unless `native` is an IPv4 or IPv6 address.
  [[nodiscard]] static Endpoint of(const sockaddr& native);
  /// The local end of a socket.
  [[nodiscard]] static Endpoint of(const Fd& socket);

  explicit operator bool() const { return family == Family::kIpv4 || family == Family::kIpv6; }
  /// Such as "10.0.0.7:20117".
  [[nodiscard]] std::string name() const;

  // These return a non-blocking socket, or none and set errno.

  /// Port 0 takes any free port.
  [[nodiscard]] Fd bind() const;
  /// The connection may still be under way.
  [[nodiscard]] Fd connect() const;

  auto operator<=>(const Endpoint&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace ctxbroker::ipc
