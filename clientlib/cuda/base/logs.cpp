#include "clientlib/cuda/base/logs.hpp"

#include <unistd.h>

#include <chrono>
#include <ctime>
#include <deque>
#include <fstream>
#include <iomanip>
#include <utility>

#include "clientlib/cuda/base/handles.hpp"

namespace ctxbroker::cuda {
namespace {

// The driver's own limits.
constexpr std::size_t kMaxLines = 100;
constexpr std::size_t kMaxLineBytes = 256;

struct Listener {
  CUlogsCallback function;
  void* data;
};

struct Log {
  /// The lines from the one that `iterator` names, or from the oldest. Hold the mutex.
  [[nodiscard]] std::vector<std::string_view> lines_from(const CUlogIterator* iterator) const {
    const std::size_t wanted = iterator != nullptr ? count - *iterator : lines.size();
    return {lines.end() - static_cast<std::ptrdiff_t>(std::min(wanted, lines.size())), lines.end()};
  }

  std::mutex mutex;
  std::deque<std::string> lines;
  CUlogIterator count = 0;  ///< Of all lines so far.
};

/// In the driver's form.
std::string line_for(std::string_view message) {
  using namespace std::chrono;
  const system_clock::time_point now = system_clock::now();
  const std::time_t seconds = system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  const auto millisecond = duration_cast<milliseconds>(now.time_since_epoch()).count() % 1000;
  const std::string line =
      ipc::text('[', std::put_time(&local, "%T"), '.', std::setfill('0'), std::setw(3), millisecond,
                "][", gettid(), "][CUDA][E] ", message);
  return line.substr(0, kMaxLineBytes - 2) + '\n';
}

}  // namespace

void log_error(std::string_view message) {
  {
    Log& log = forever<Log>();
    const std::lock_guard lock(log.mutex);
    if (log.lines.size() == kMaxLines) log.lines.pop_front();
    log.lines.push_back(line_for(message));
    ++log.count;
  }
  thread_local bool in_callback = false;  // A callback's own calls may fail too.
  if (std::exchange(in_callback, true)) return;
  for (const auto& listener : handles<Listener>().all()) {
    std::string copy(message);
    listener->function(listener->data, CU_LOG_LEVEL_ERROR, copy.data(), copy.size());
  }
  in_callback = false;
}

CUresult cuLogsRegisterCallback(CUlogsCallback function, void* data, CUlogsCallbackHandle* handle) {
  require(function != nullptr, "the callback is null");
  give_if_wanted(handle, handles<Listener>().add<CUlogsCallbackHandle>(
                             std::make_shared<Listener>(Listener{function, data})));
  return kOk;
}

CUresult cuLogsUnregisterCallback(CUlogsCallbackHandle handle) {
  handles<Listener>().remove(handle, CUDA_ERROR_INVALID_VALUE);
  return kOk;
}

CUresult cuLogsCurrent(CUlogIterator* iterator, unsigned flags) {
  require(flags == 0, "bad flags");
  Log& log = forever<Log>();
  const std::lock_guard lock(log.mutex);
  return give(iterator, log.count);
}

CUresult cuLogsDumpToFile(CUlogIterator* iterator, const char* path, unsigned flags) {
  require(path != nullptr && flags == 0, "a null path or bad flags");
  Log& log = forever<Log>();
  const std::lock_guard lock(log.mutex);
  std::ofstream file(path);
  for (const std::string_view line : log.lines_from(iterator)) file << line;
  require(file.flush().good(), "the file cannot be written", CUDA_ERROR_OPERATING_SYSTEM);
  give_if_wanted(iterator, log.count);
  return kOk;
}

// Where not all the lines fit, the newest are kept.
CUresult cuLogsDumpToMemory(CUlogIterator* iterator, char* buffer, std::size_t* size,
                            unsigned flags) {
  require(buffer != nullptr && at(size) > 0 && flags == 0, "no room or bad flags");
  Log& log = forever<Log>();
  const std::lock_guard lock(log.mutex);
  const std::vector<std::string_view> lines = log.lines_from(iterator);
  std::string text;
  for (auto line = lines.rbegin(); line != lines.rend() && text.size() + line->size() < *size;
       ++line)
    text.insert(0, *line);
  std::copy_n(text.c_str(), text.size() + 1, buffer);
  give_if_wanted(iterator, log.count);
  return give(size, text.size());
}

}  // namespace ctxbroker::cuda
