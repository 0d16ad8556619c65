#include "broker/collectives/remote/links/connection.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <utility>

namespace ctxbroker::broker::remote {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxBodyBytes = 2 << 20;
constexpr std::size_t kMaxStrangerBytes = 256;
constexpr std::size_t kReadBytes = 64 << 10;
constexpr std::chrono::milliseconds kTick = 500ms;

}  // namespace

Connection::Connection(Loop& loop, ipc::Fd socket, std::chrono::milliseconds patience)
    : loop_(loop), socket_(std::move(socket)), patience_(patience) {
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  watch();
  ticker_ = loop_.after(kTick, [this] { tick(); });
}

void Connection::on(OnMessage on_message, OnEnd on_end) {
  on_message_ = std::move(on_message);
  on_end_ = std::move(on_end);
}

void Connection::watch() {
  const auto serve = [this] {
    const ConnectionRef alive = shared_from_this();
    try {
      receive();
      if (ready_) flush();
    } catch (const std::exception& error) {
      end(error.what());
    }
  };
  ready_.reset();  // libuv takes one watcher for a descriptor.
  ready_ = watching_writes_ ? loop_.on_readable_or_writable(socket_.get(), serve)
                            : loop_.on_readable(socket_.get(), serve);
}

void Connection::send(const Message& message) {
  if (!ready_) return;
  const auto size = static_cast<std::uint32_t>(message.body.size());
  ipc::append(outgoing_,
              ipc::bytes_of(Header{.secret = message.secret, .kind = message.kind, .size = size}));
  ipc::append(outgoing_, message.body);
  if (!watching_writes_) flush();
}

void Connection::flush() {
  while (sent_ < outgoing_.size()) {
    // After an error the socket is readable, and receive() ends the connection.
    const ssize_t size =
        ::send(socket_.get(), &outgoing_[sent_], outgoing_.size() - sent_, MSG_NOSIGNAL);
    if (size <= 0) break;
    sent_ += static_cast<std::size_t>(size);
  }
  if (sent_ == outgoing_.size()) {
    outgoing_.clear();
    sent_ = 0;
  }
  if (watching_writes_ == !outgoing_.empty()) return;
  watching_writes_ = !outgoing_.empty();
  watch();
}

void Connection::receive() {
  std::array<std::byte, kReadBytes> buffer;  // NOLINT(cppcoreguidelines-pro-type-contact-init)
  const ssize_t size = recv(socket_.get(), buffer.data(), buffer.size(), 0);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
  if (size <= 0) throw Failure(Code::kPeerFailed, "its connection closed");
  ipc::append(incoming_, Bytes(buffer).first(static_cast<std::size_t>(size)));
  if (trusted_) silence_ = 0ms;
  deliver();
}

void Connection::deliver() {
  Bytes rest = incoming_;
  // With the owner gone, only this turn's reference is left.
  while (rest.size() >= sizeof(Header) && weak_from_this().use_count() > 1) {
    Bytes body = rest;
    const auto header = ipc::take<Header>(body);
    if (header.magic != Header::kMagic || header.version != kLinkVersion ||
        header.size > (trusted_ ? kMaxBodyBytes : kMaxStrangerBytes)) {
      throw Failure(Code::kProtocol, "it does not speak this release's protocol");
    }
    if (body.size() < header.size) break;
    rest = body.subspan(header.size);
    if (trusted_ && header.kind == Kind::kBeat) continue;
    const OnMessage handler = on_message_;  // It may replace itself.
    handler({header.secret, header.kind, body.first(header.size)});
  }
  incoming_.erase(incoming_.begin(), incoming_.end() - static_cast<std::ptrdiff_t>(rest.size()));
}

void Connection::tick() {
  const ConnectionRef alive = shared_from_this();
  silence_ += kTick;
  if (silence_ > patience_) {
    return end(
        ipc::text("it was silent for ", std::chrono::duration<double>(patience_).count(), " s"));
  }
  if (trusted_) send({.kind = Kind::kBeat});
  ticker_ = loop_.after(kTick, [this] { tick(); });
}

void Connection::end(const std::string& cause) {
  ready_.reset();
  ticker_.reset();
  socket_ = {};
  if (const OnEnd handler = std::exchange(on_end_, nullptr)) handler(cause);
}

}  // namespace ctxbroker::broker::remote
