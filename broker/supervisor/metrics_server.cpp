#include "broker/supervisor/metrics_server.hpp"

#include <array>

#include "ipc/base/endpoint.hpp"
#include "ipc/base/failure.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMaxVisits = 16;
constexpr std::size_t kMaxRequestBytes = 8192;

}  // namespace

int judge_request(std::string_view request) {
  if (request.find("\r\n\r\n") == std::string_view::npos) {
    return request.size() < kMaxRequestBytes ? 0 : 400;
  }
  if (!request.starts_with("GET ")) return 405;
  return request.starts_with("GET /metrics ") || request.starts_with("GET /metrics?") ? 200 : 404;
}

MetricsServer::MetricsServer(Loop& loop, int port, std::function<void(Deliver)> make_page)
    : loop_(loop), make_page_(std::move(make_page)) {
  const ipc::Endpoint address{
      ipc::Endpoint::Family::kIpv4, static_cast<std::uint16_t>(port), {127, 0, 0, 1}};
  listener_ = address.bind();
  if (!listener_ || ::listen(listener_.get(), SOMAXCONN) != 0) {
    const int error = errno;
    throw ipc::Failure(ipc::Code::kSystem,
                       ipc::Failure::system("serve metrics on " + address.name(), error).what(),
                       "; choose another --metrics-port");
  }
  listen();
}

void MetricsServer::listen() {
  accepting_ = loop_.on_readable(listener_.get(), [this] { accept(); });
}

void MetricsServer::accept() {
  ipc::Fd socket(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) {
    accepting_ = loop_.after(200ms, [this] { listen(); });  // It may stay readable.
    return;
  }
  if (visits_.size() == kMaxVisits) visits_.erase(visits_.begin());
  const std::uint64_t number = ++last_visit_;
  Visit& visit = visits_[number];
  visit.socket = std::move(socket);
  visit.polling = loop_.on_readable(visit.socket.get(), [=, this] { read(number); });
  visit.timer = loop_.after(10s, [=, this] { visits_.erase(number); });
}

void MetricsServer::read(std::uint64_t number) {
  Visit& visit = visits_.at(number);
  std::array<char, kMaxRequestBytes> buffer{};
  const ssize_t size = recv(visit.socket.get(), buffer.data(), buffer.size(), 0);
  if (size < 0 && errno == EAGAIN) return;
  if (size <= 0) return void(visits_.erase(number));
  visit.bytes.append(buffer.data(), static_cast<std::size_t>(size));
  const int status = judge_request(visit.bytes);
  if (status == 0) return;
  visit.polling.reset();
  if (status != 200) return respond(number, status, "Only GET /metrics is served here.\n");
  make_page_([=, this](const std::string& page) { respond(number, 200, page); });
}

void MetricsServer::respond(std::uint64_t number, int status, const std::string& body) {
  const auto found = visits_.find(number);
  if (found == visits_.end()) return;
  Visit& visit = found->second;
  visit.bytes = ipc::text("HTTP/1.1 ", status, status == 200 ? " OK" : " Refused",
                          "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8"
                          "\r\nConnection: close\r\nContent-Length: ",
                          body.size(), "\r\n\r\n", body);
  visit.polling = loop_.on_writable(visit.socket.get(), [=, this] { write(number); });
}

void MetricsServer::write(std::uint64_t number) {
  Visit& visit = visits_.at(number);
  const ssize_t size =
      send(visit.socket.get(), visit.bytes.data(), visit.bytes.size(), MSG_NOSIGNAL);
  if (size < 0 && errno == EAGAIN) return;
  if (size > 0) visit.bytes.erase(0, static_cast<std::size_t>(size));
  if (size <= 0 || visit.bytes.empty()) visits_.erase(number);
}

}  // namespace ctxbroker::broker
