#include "broker/session/control_writer.hpp"

#include <utility>

namespace ctxbroker::broker {

void ControlWriter::wake() noexcept {
  woken_.store(true);
  control_.broker_bell.ring();
}

void ControlWriter::publish(ipc::Slot slot, std::uint64_t completed, std::uint64_t stalled) {
  // Released by the next store, so that the client cannot take the line away between the two.
  control_.streams[slot].stalled.store(stalled, std::memory_order_relaxed);
  control_.streams[slot].completed.store(completed);
  control_.client_bell.ring();
}

void ControlWriter::write_reply(Code code, Bytes head, Bytes tail) {
  head = head.first(std::min(head.size(), ipc::kMaxReplyBytes));
  tail = tail.first(std::min(tail.size(), ipc::kMaxReplyBytes - head.size()));
  std::ranges::copy(tail, std::ranges::copy(head, control_.reply.begin()).out);
  control_.reply_code = code;
  control_.reply_size = static_cast<std::uint32_t>(head.size() + tail.size());
}

void ControlWriter::publish_replies(std::uint64_t count) {
  control_.replies.store(count);
  control_.client_bell.ring();
}

void ControlWriter::print(std::string_view text) {
  if (unprinted_ > 0 && control_.printed.empty()) {
    control_.printed.write(
        ipc::text("\nctxbroker: ", std::exchange(unprinted_, 0),
                  " bytes of kernels' output were dropped; synchronize more often\n"));
  }
  if (!text.empty()) unprinted_ += text.size() - control_.printed.write(text);
}

void ControlWriter::notify_client() {
  control_.news.fetch_add(1);
  control_.client_bell.ring();
}

void ControlWriter::tell_user(std::string_view line) {
  control_.notice.set(line);
  control_.notices.fetch_add(1);
}

void ControlWriter::fail(const Failure& failure) {
  if (!failed_.exchange(true)) control_.fail(failure);
}

}  // namespace ctxbroker::broker
