#pragma once

#include <mutex>

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/driver.hpp"

namespace ctxbroker::broker::cuda {

/// Words of pinned memory in which the GPU says how far each stream has come. Thread-safe. It must
/// outlive its words.
class ProgressWords {
 public:
  /// Counts the points that have been recorded on one stream, and those that have finished.
  class Word : public std::enable_shared_from_this<Word> {
   public:
    Word(ProgressWords& owner, std::uint32_t* finished) : owner_(owner), finished_(finished) {}
    Word(const Word&) = delete;
    ~Word();

    [[nodiscard]] DriverProgressRef record(CUstream stream);

   private:
    class Point;

    ProgressWords& owner_;
    std::uint32_t* finished_;
    std::uint32_t recorded_ = *finished_;
  };

  ProgressWords();

  /// Null if all are taken.
  [[nodiscard]] std::shared_ptr<Word> take();

 private:
  std::mutex mutex_;
  std::vector<std::uint32_t*> free_;
};

}  // namespace ctxbroker::broker::cuda
