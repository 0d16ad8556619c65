#include "broker/collectives/remote/links/link_table.hpp"

namespace ctxbroker::broker::remote {
namespace {

using namespace std::chrono_literals;

/// More wait in the kernel's backlog, so that they cannot use up the broker's descriptors.
constexpr std::size_t kMaxStrangers = 512;

}  // namespace

ListenerRef LinkTable::listen(const ipc::Endpoint& endpoint) {
  std::erase_if(listeners_, [](const auto& entry) { return entry.second.expired(); });
  if (const auto open = listeners_.find(endpoint); open != listeners_.end())
    return open->second.lock();
  ipc::Fd socket = endpoint.bind();
  if (!socket || ::listen(socket.get(), SOMAXCONN) != 0) return nullptr;
  auto listener = std::make_shared<Listener>();
  listener->endpoint = ipc::Endpoint::of(socket);
  listener->socket = std::move(socket);
  watch(listener);
  listeners_[endpoint] = listener;
  return listener;
}

void LinkTable::watch(const ListenerRef& listener) {
  listener->accepting = loop_.on_readable(
      listener->socket.get(), [this, weak = std::weak_ptr(listener)] { accept(weak.lock()); });
}

void LinkTable::accept(const ListenerRef& listener) {
  const std::weak_ptr port(listener);
  while (strangers_.size() < kMaxStrangers) {
    ipc::Fd socket(accept4(listener->socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket && errno == EAGAIN) return;
    if (!socket) break;
    const auto stranger = std::make_shared<Connection>(loop_, std::move(socket), patience_);
    Connection* const self = stranger.get();
    strangers_[self] = stranger;
    stranger->on(
        [=, this](const Message& first) {
          admit(strangers_.extract(self).mapped(), first, port.lock());
        },
        [=, this](const std::string& /*cause*/) { strangers_.erase(self); });
  }
  // The socket stays readable, so pause instead of spinning.
  listener->accepting = loop_.after(100ms, [=, this] { watch(port.lock()); });
}

void LinkTable::admit(const ConnectionRef& stranger, const Message& first,
                      const ListenerRef& listener) {
  if (!owner_.knows(first.secret) || (first.kind != Kind::kEnroll && first.kind != Kind::kHello))
    return;
  stranger->trust();
  if (first.kind == Kind::kEnroll) return owner_.on_enrollment(stranger, first, listener);

  Bytes body = first.body;
  const auto from = ipc::take<BrokerKey>(body);
  if (const auto old = links_.find(from); old != links_.end() && old->second.incoming) {
    lose(from, "it gave up its earlier link");
  }
  links_[from].incoming = stranger;
  stranger->on([=, this](const Message& message) { owner_.on_message(from, message); },
               [=, this](const std::string& cause) { lose(from, cause); });
}

ConnectionRef LinkTable::dial(const ipc::Endpoint& endpoint) {
  ipc::Fd socket = endpoint.connect();
  if (const int error = errno; !socket)
    throw Failure::system("reach the broker at " + endpoint.name(), error);
  auto connection = std::make_shared<Connection>(loop_, std::move(socket), patience_);
  connection->trust();
  return connection;
}

void LinkTable::link(const BrokerContact& broker, const ipc::Token& secret) {
  ConnectionRef& outgoing = links_[broker.key].outgoing;
  if (outgoing) return;
  outgoing = dial(broker.listener);
  outgoing->on(
      [](const Message& /*message*/) { throw Failure(Code::kProtocol, "it spoke out of turn"); },
      [this, to = broker.key](const std::string& cause) { lose(to, cause); });
  outgoing->send({secret, Kind::kHello, ipc::bytes_of(key_)});
}

void LinkTable::send(const BrokerKey& to, const Message& message) {
  const auto found = links_.find(to);
  if (found != links_.end() && found->second.outgoing) found->second.outgoing->send(message);
}

void LinkTable::lose(BrokerKey broker, const std::string& cause) {
  links_.erase(broker);
  owner_.on_loss(broker, cause);
}

}  // namespace ctxbroker::broker::remote
