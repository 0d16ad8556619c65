#include "ipc/base/endpoint.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <cstring>

#include "ipc/base/failure.hpp"

namespace ctxbroker::ipc {
namespace {

union Native {
  sockaddr_in6 ipv6;
  sockaddr_in ipv4;
  sockaddr any;
};

Native native_of(const Endpoint& endpoint) {
  Native native{};
  if (endpoint.family == Endpoint::Family::kIpv4) {
    native.ipv4 = {.sin_family = AF_INET, .sin_port = htons(endpoint.port)};
    std::memcpy(&native.ipv4.sin_addr, endpoint.address.data(), sizeof(in_addr));
  } else if (endpoint.family == Endpoint::Family::kIpv6) {
    native.ipv6 = {.sin6_family = AF_INET6, .sin6_port = htons(endpoint.port)};
    std::memcpy(&native.ipv6.sin6_addr, endpoint.address.data(), sizeof(in6_addr));
  }
  return native;
}

Fd open_socket(const Native& native) {
  return Fd(socket(native.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

}  // namespace

Endpoint Endpoint::of(const sockaddr& native) {
  Endpoint endpoint;
  if (native.sa_family == AF_INET) {
    const auto& ipv4 = reinterpret_cast<const sockaddr_in&>(native);
    endpoint = {Family::kIpv4, ntohs(ipv4.sin_port)};
    std::memcpy(endpoint.address.data(), &ipv4.sin_addr, sizeof(in_addr));
  } else if (native.sa_family == AF_INET6) {
    const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(native);
    endpoint = {Family::kIpv6, ntohs(ipv6.sin6_port)};
    std::memcpy(endpoint.address.data(), &ipv6.sin6_addr, sizeof(in6_addr));
  }
  return endpoint;
}

Endpoint Endpoint::of(const Fd& socket) {
  Native native{};
  socklen_t size = sizeof native;
  return getsockname(socket.get(), &native.any, &size) == 0 ? of(native.any) : Endpoint();
}

std::string Endpoint::name() const {
  if (!*this) return "no address";
  const bool ipv4 = family == Family::kIpv4;
  std::array<char, INET6_ADDRSTRLEN> digits{};
  inet_ntop(ipv4 ? AF_INET : AF_INET6, address.data(), digits.data(), digits.size());
  return text(ipv4 ? "" : "[", digits.data(), ipv4 ? ":" : "]:", port);
}

Fd Endpoint::bind() const {
  const Native native = native_of(*this);
  Fd socket = open_socket(native);
  const int on = 1;
  if (!socket || setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), &native.any, sizeof native) != 0) {
    return {};
  }
  return socket;
}

Fd Endpoint::connect() const {
  const Native native = native_of(*this);
  Fd socket = open_socket(native);
  if (!socket ||
      (::connect(socket.get(), &native.any, sizeof native) != 0 && errno != EINPROGRESS)) {
    return {};
  }
  return socket;
}

}  // namespace ctxbroker::ipc
