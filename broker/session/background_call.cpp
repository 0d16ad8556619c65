#include "broker/session/background_call.hpp"

namespace ctxbroker::broker {

BackgroundCall::BackgroundCall(Driver& driver, ClientInfo& client, Work work)
    : thread_([this, &driver, &client, work = std::move(work)](const std::stop_token& stop) {
        try {
          driver.bind_thread();
          work({.stop = stop,
                .requester = &client.work,
                .on_long_wait = [&](const std::string& obstacle) {
                  client.note_obstacle(obstacle);
                }});
        } catch (...) {
          failure_ = std::current_exception();
        }
        client.note_obstacle("");
        ended_ = true;
        client.control_writer->wake();
      }) {}

}  // namespace ctxbroker::broker
