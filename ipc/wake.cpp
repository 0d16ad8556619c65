#include "ipc/wake.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ctxbroker::ipc {

// std::atomic::wait does not work across processes: a library may use a private futex, and GCC's
// skips the wake unless the notifying process has a waiter.
void Bell::ring_always() noexcept {
  armed_.store(0);
  rings_.fetch_add(1);
  syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bell::sleep(std::uint32_t seen, Clock::duration timeout) noexcept {
  const auto nanoseconds = std::chrono::nanoseconds(timeout).count();
  const timespec limit{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &rings_, FUTEX_WAIT, seen, timeout == kForever ? nullptr : &limit, nullptr, 0);
}

}  // namespace ctxbroker::ipc
