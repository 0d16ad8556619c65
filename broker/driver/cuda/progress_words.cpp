#include "broker/driver/cuda/progress_words.hpp"

namespace ctxbroker::broker::cuda {

class ProgressWords::Word::Point : public DriverProgress {
 public:
  explicit Point(std::shared_ptr<const Word> word)
      : word_(std::move(word)), number_(word_->recorded_) {}

  // The difference is right even when the counter has wrapped. Acquire, paired with the barrier
  // that the GPU puts before its write.
  [[nodiscard]] bool finished() const override {
    const std::uint32_t reached =
        std::atomic_ref(*word_->finished_).load(std::memory_order_acquire);
    return static_cast<std::int32_t>(reached - number_) >= 0;
  }

 private:
  std::shared_ptr<const Word> word_;
  std::uint32_t number_;
};

ProgressWords::Word::~Word() {
  const std::lock_guard lock(owner_.mutex_);
  owner_.free_.push_back(finished_);
}

DriverProgressRef ProgressWords::Word::record(CUstream stream) {
  check(api().cuStreamWriteValue32(stream, reinterpret_cast<CUdeviceptr>(finished_), ++recorded_,
                                   CU_STREAM_WRITE_VALUE_DEFAULT),
        "follow the GPU's work");
  return std::make_shared<Point>(shared_from_this());
}

ProgressWords::ProgressWords() {
  constexpr std::size_t kWords = 4096;
  using Line = std::array<std::uint32_t, 16>;  // A cache line for each, as threads poll them.
  void* memory = nullptr;
  check(api().cuMemHostAlloc(&memory, kWords * sizeof(Line), CU_MEMHOSTALLOC_DEVICEMAP),
        "pin host memory");
  for (Line& line : std::span(static_cast<Line*>(memory), kWords)) {
    line = {};
    free_.push_back(line.data());
  }
}

std::shared_ptr<ProgressWords::Word> ProgressWords::take() {
  const std::lock_guard lock(mutex_);
  if (free_.empty()) return nullptr;
  auto word = std::make_shared<Word>(*this, free_.back());
  free_.pop_back();
  return word;
}

}  // namespace ctxbroker::broker::cuda
