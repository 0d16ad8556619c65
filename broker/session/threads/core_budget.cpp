#include "broker/session/threads/core_budget.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <tuple>
#include <vector>

#include "broker/base/host_limits.hpp"

namespace ctxbroker::broker {
namespace {

using namespace std::chrono_literals;
using ipc::Clock;

/// A broker owns the row whose first byte it has locked. One that is idle or dead stops writing,
/// and its row goes stale. A row that is read half-written misleads only until the next reading.
struct Row {
  Clock::time_point written;
  std::int64_t threads;
  cpu_set_t allowed;
};
constexpr std::size_t kMostRows = 256;

off_t offset_of(std::size_t row) { return static_cast<off_t>(row * sizeof(Row)); }

}  // namespace

CoreBudget::Allowance CoreBudget::read_allowance() {
  Allowance allowance{.quota = read_cpu_quota()};
  sched_getaffinity(0, sizeof allowance.cores, &allowance.cores);
  return allowance;
}

void CoreBudget::share_through(ipc::Fd file) {
  const std::lock_guard lock(mutex_);
  fcntl(file.get(), F_SETFL, 0);  // With O_APPEND, pwrite() would append.
  for (row_ = 0; row_ < kMostRows; ++row_) {
    const struct flock byte {
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = offset_of(row_), .l_len = 1
    };
    if (fcntl(file.get(), F_OFD_SETLK, &byte) == 0) break;
  }
  file_ = std::move(file);
}

void CoreBudget::refresh(Clock::time_point now, int threads) {
  if (now < next_refresh_.load(std::memory_order_relaxed)) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) return;
  next_refresh_ = now + kInterval;
  if (now >= next_reading_) {
    next_reading_ = now + 1s;
    allowance_ = read_();
  }
  const cpu_set_t& allowed = allowance_.cores;
  const double all = std::min<double>(CPU_COUNT(&allowed), allowance_.quota);
  rationed_ = all < CPU_COUNT(&allowed);
  const double others = file_ ? exchange(now, threads, allowed) : 0;
  // When they are too few for all, each broker has its part.
  const double part = others > 0 ? all * threads / (threads + others) : all;
  cores_ = static_cast<int>(std::max({all - others, part, 1.0}));
}

double CoreBudget::exchange(Clock::time_point now, int threads, const cpu_set_t& allowed) {
  const Row own{now, threads, allowed};
  if (row_ < kMostRows) std::ignore = pwrite(file_.get(), &own, sizeof own, offset_of(row_));
  std::vector<Row> rows(kMostRows);
  const ssize_t bytes = pread(file_.get(), rows.data(), rows.size() * sizeof(Row), 0);
  rows.resize(static_cast<std::size_t>(std::max<ssize_t>(bytes, 0)) / sizeof(Row));
  double others = 0;
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const Row& row = rows[index];
    const bool fresh = row.written > now - 3 * kInterval && row.written < now + kInterval;
    if (index == row_ || !fresh || row.threads <= 0) continue;
    cpu_set_t common{};
    CPU_AND(&common, &row.allowed, &allowed);
    others += static_cast<double>(row.threads) * CPU_COUNT(&common) /
              std::max(CPU_COUNT(&row.allowed), 1);
  }
  return others;
}

}  // namespace ctxbroker::broker
