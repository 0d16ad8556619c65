#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "broker/base/loop.hpp"
#include "ipc/base/fd.hpp"

namespace ctxbroker::broker {

/// The status that answers the bytes of a request so far: 200, 400, 404, 405, or 0 for "read on".
[[nodiscard]] int judge_request(std::string_view request);

/// Serves GET /metrics on loopback, one request for each connection.
class MetricsServer {
 public:
  using Deliver = std::function<void(const std::string& page)>;

  /// `make_page` may call its argument later. Throws if the port is taken.
  MetricsServer(Loop& loop, int port, std::function<void(Deliver)> make_page);

 private:
  struct Visit {
    ipc::Fd socket;
    std::string bytes;  // The request so far, and then the rest of the response.
    Loop::Handle polling, timer;
  };

  void listen();
  void accept();
  void read(std::uint64_t number);
  void respond(std::uint64_t number, int status, const std::string& body);
  void write(std::uint64_t number);

  Loop& loop_;
  std::function<void(Deliver)> make_page_;
  ipc::Fd listener_;
  Loop::Handle accepting_;
  std::map<std::uint64_t, Visit> visits_;
  std::uint64_t last_visit_ = 0;
};

}  // namespace ctxbroker::broker
