#pragma once

#include <cstddef>
#include <ctxbroker/session.hpp>
#include <memory>
#include <span>
#include <string>

namespace ctxbroker::bench {

/// What the latency benchmark times: one stream, with a device buffer and a pinned one of the same
/// size. It is for a worker process. Failures throw std::runtime_error or Error.
class Subject {
 public:
  Subject() = default;
  Subject(const Subject&) = delete;
  Subject& operator=(const Subject&) = delete;
  virtual ~Subject() = default;

  /// Queues an empty kernel of one thread.
  virtual void launch() = 0;
  /// Queues a copy of the whole device buffer.
  virtual void upload(std::span<const std::byte> from) = 0;
  virtual void download(std::span<std::byte> to) = 0;
  virtual void synchronize() = 0;
  [[nodiscard]] virtual std::span<std::byte> pinned() = 0;
};

[[nodiscard]] std::unique_ptr<Subject> subject_on_broker(const Session& session, std::size_t bytes);
[[nodiscard]] std::unique_ptr<Subject> subject_in_own_context(const std::string& gpu,
                                                              std::size_t bytes);

}  // namespace ctxbroker::bench
