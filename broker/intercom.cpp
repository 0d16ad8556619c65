#include "broker/intercom.hpp"

namespace ctxbroker::broker {
namespace {

struct Header {
  std::uint64_t number, value;
  Memo::Kind kind;
};

}  // namespace

bool send_now(const ipc::Socket& socket, const Memo& memo) {
  const Header header{memo.number, memo.value, memo.kind};
  std::vector<std::byte> bytes;
  ipc::append(bytes, ipc::bytes_of(header));
  ipc::append(bytes, ipc::text_bytes(memo.text));
  bytes.resize(std::min(bytes.size(), ipc::Socket::kMaxMessageBytes));
  return socket.send(bytes, memo.fd);
}

Intercom::Intercom(Loop& loop, ipc::Socket socket, std::function<void(Memo)> on_memo,
                   Loop::Callback on_hang_up)
    : loop_(loop),
      socket_(std::move(socket)),
      on_memo_(std::move(on_memo)),
      on_hang_up_(std::move(on_hang_up)),
      reading_(loop.on_readable(socket_.fd(), [this] { receive(); })) {}

void Intercom::send(Memo memo) {
  if (!reading_) return;
  unsent_.push_back(std::move(memo));
  if (unsent_.size() == 1) flush();
}

void Intercom::flush() {
  while (!unsent_.empty() && send_now(socket_, unsent_.front())) unsent_.pop_front();
  // A timer, as no poll tells when the user's count of descriptors in flight has room again.
  if (!unsent_.empty()) retrying_ = loop_.after(std::chrono::milliseconds(2), [this] { flush(); });
}

void Intercom::receive() {
  while (std::optional<ipc::Message> message = reading_ ? socket_.receive() : std::nullopt) {
    if (message->bytes.empty()) {
      reading_.reset();
      retrying_.reset();
      unsent_.clear();
      return on_hang_up_();
    }
    ipc::Bytes bytes = message->bytes;
    const auto header = ipc::take<Header>(bytes);
    on_memo_({header.kind, header.number, header.value, std::string(ipc::as_text(bytes)),
              std::move(message->fd)});
  }
}

}  // namespace ctxbroker::broker
