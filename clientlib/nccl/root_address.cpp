#include "clientlib/nccl/root_address.hpp"

#include <netdb.h>

#include <bit>
#include <charconv>
#include <list>

#include "clientlib/nccl/errors.hpp"
#include "util/setting.hpp"

namespace ctxbroker::nccl {
namespace {

using namespace std::chrono_literals;

constexpr std::array kMagic = {'c', 't', 'x', 'b', 'r', 'o', 'o', 't'};

struct AddressId {
  std::array<char, 8> magic = kMagic;
  ipc::Endpoint address;
  std::array<std::byte, sizeof(core::UniqueId) - kMagic.size() - sizeof(ipc::Endpoint)> zeros{};
};

/// What a rank sends to rank 0, which answers with the new id.
struct Request {
  std::array<char, 8> magic = kMagic;
  std::uint32_t size = 0;
};

/// HOST:PORT, where an IPv6 address stands in brackets. Empty if there is no such address.
ipc::Endpoint resolve(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return {};
  std::uint16_t port = 0;
  const auto parsed = std::from_chars(text.begin() + colon + 1, text.end(), port);
  if (parsed.ptr != text.end() || port == 0) return {};
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(std::string(host).c_str(), nullptr, &hints, &found) != 0) return {};
  ipc::Endpoint address = ipc::Endpoint::of(*found->ai_addr);
  freeaddrinfo(found);
  address.port = port;
  return address;
}

/// A connection that is to bring one message.
template <class Message>
class Incoming {
 public:
  enum class State { kWaiting, kWhole, kLost };

  explicit Incoming(ipc::Fd socket) : socket_(std::move(socket)) {}

  [[nodiscard]] State read() {
    const ssize_t got = recv(socket_.get(), bytes_.data() + size_, bytes_.size() - size_, 0);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return State::kWaiting;
    if (got <= 0) return State::kLost;
    size_ += static_cast<std::size_t>(got);
    return size_ == bytes_.size() ? State::kWhole : State::kWaiting;
  }
  [[nodiscard]] Message message() const { return std::bit_cast<Message>(bytes_); }

  /// A new connection's buffer takes so short a message whole, or not at all.
  [[nodiscard]] bool send(ipc::Bytes bytes) const {
    return ::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

 private:
  ipc::Fd socket_;
  std::array<std::byte, sizeof(Message)> bytes_{};
  std::size_t size_ = 0;
};

/// Rank 0. It stops listening before it joins, so that no rank can ask it for the id of the next
/// communicator.
class IdServer : public Origin {
 public:
  IdServer(const ipc::Endpoint& address, std::uint32_t size)
      : address_(address), place_{core::generate_unique_id(address), 0, size}, missing_(size - 1) {
    if (missing_ == 0) return;
    listener_ = address.bind();
    if (listener_ && listen(listener_.get(), SOMAXCONN) == 0) return;
    const int error = errno;
    throw Failure(Code::kSystem, Failure::system("listen at " + address.name(), error).what(),
                  "; NCCL_COMM_ID must name a free port on the machine of rank 0");
  }
  IdServer(const IdServer&) = delete;
  ~IdServer() override {
    // Closing is not enough if a forked child holds the descriptor.
    if (listener_ && getpid() == owner_) shutdown(listener_.get(), SHUT_RDWR);
  }

  bool done() override {
    if (missing_ == 0) return true;
    for (std::size_t accepted = 0; accepted < kMaxCallers / 2; ++accepted) {
      ipc::Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
      if (!socket) break;
      callers_.emplace_back(std::move(socket));
    }
    callers_.remove_if([this](Caller& caller) { return serve(caller); });
    while (callers_.size() > kMaxCallers) callers_.pop_front();  // A rank calls again.
    return missing_ == 0;
  }

  [[nodiscard]] Place place() const override { return place_; }

  [[nodiscard]] std::string delay() const override {
    return ipc::text(missing_, " of ", place_.size, " ranks did not call rank 0 at NCCL_COMM_ID (",
                     address_.name(), ')');
  }

 private:
  using Caller = Incoming<Request>;
  static constexpr std::size_t kMaxCallers = 128;

  /// Returns whether the connection has no more use.
  bool serve(Caller& caller) {
    const Caller::State state = caller.read();
    if (state != Caller::State::kWhole) return state == Caller::State::kLost;
    const Request request = caller.message();
    if (missing_ > 0 && request.magic == kMagic && caller.send(place_.id)) {
      // Of two sizes the brokers tell both ranks, once this one has joined.
      missing_ = request.size == place_.size ? missing_ - 1 : 0;
    }
    return true;
  }

  const pid_t owner_ = getpid();
  const ipc::Endpoint address_;
  const Place place_;
  std::uint32_t missing_;
  ipc::Fd listener_;
  std::list<Caller> callers_;
};

/// Any other rank. It calls again and again until rank 0 answers.
class IdClient : public Origin {
 public:
  IdClient(const ipc::Endpoint& address, const Place& place) : address_(address), place_(place) {}

  bool done() override {
    if (!call_) dial();
    if (!call_) return false;
    if (!asked_) asked_ = call_->send(ipc::bytes_of(Request{.size = place_.size}));
    const Call::State state = !asked_ && errno != EAGAIN ? Call::State::kLost : call_->read();
    if (state == Call::State::kWhole) place_.id = call_->message();
    if (state == Call::State::kLost) call_.reset();
    return state == Call::State::kWhole;
  }

  [[nodiscard]] Place place() const override { return place_; }

  [[nodiscard]] std::string delay() const override {
    return ipc::text("rank 0 did not answer at NCCL_COMM_ID (", address_.name(), ')');
  }

 private:
  using Call = Incoming<core::UniqueId>;

  void dial() {
    if (core::Clock::now() < next_call_) return;
    next_call_ = core::Clock::now() + 20ms;
    asked_ = false;
    ipc::Fd socket = address_.connect();
    if (!socket) return;
    // TCP connects a socket to itself if it happens to get the very port that it calls.
    if (ipc::Endpoint::of(socket) != address_) {
      call_.emplace(std::move(socket));
    } else {
      const linger at_once{1, 0};
      setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    }
  }

  const ipc::Endpoint address_;
  Place place_;
  core::Clock::time_point next_call_;
  std::optional<Call> call_;
  bool asked_ = false;
};

}  // namespace

std::optional<core::UniqueId> id_from_environment() {
  const std::string_view setting = util::setting("NCCL_COMM_ID");
  if (setting.empty()) return std::nullopt;
  if (const ipc::Endpoint address = resolve(setting)) {
    return std::bit_cast<core::UniqueId>(AddressId{.address = address});
  }
  throw Failure(Code::kInvalidValue, "NCCL_COMM_ID is '", ipc::printable(setting),
                "'; give IPV4:PORT, [IPV6]:PORT, or HOST:PORT with a known host");
}

std::shared_ptr<Origin> exchange_id(const Place& place) {
  const auto id = std::bit_cast<AddressId>(place.id);
  if (id.magic != kMagic) return nullptr;
  if (place.size > ipc::kMaxWorldSize || place.rank >= place.size) {
    throw Failure(Code::kInvalidValue, "there is no rank ", static_cast<int>(place.rank), " among ",
                  static_cast<int>(place.size), "; a communicator has 1 to ", ipc::kMaxWorldSize,
                  " ranks");
  }
  if (place.rank == 0) return std::make_shared<IdServer>(id.address, place.size);
  return std::make_shared<IdClient>(id.address, place);
}

}  // namespace ctxbroker::nccl
