#include "broker/driver/cuda/output/outputs.hpp"

#include <sys/mman.h>

#include "broker/driver/cuda/api.hpp"
#include "broker/driver/output_text.hpp"

namespace ctxbroker::broker::cuda {
namespace {

using kernels::AssertArea;

std::string_view text_in(std::span<const char> field) {
  return {field.data(), strnlen(field.data(), field.size())};
}

/// Ends a release. No kernel may be using the area.
void rearm(AssertArea& area) {
  area.failed = 0;
  for (kernels::AssertLine& line : area.lines) line.complete = 0;
  std::atomic_ref(area.phase).store((area.phase | 1) + 1);
}

}  // namespace

class Outputs::Output : public KernelOutput {
 public:
  explicit Output(Outputs& owner) : owner_(owner) {}
  Output(const Output&) = delete;
  ~Output() override {
    if (area_ != nullptr) rearm(*area_);
    std::ignore = Output::take_printed();
    const std::lock_guard lock(owner_.mutex_);
    if (area_ != nullptr) owner_.free_areas_.push_back(area_);
    if (reader_ != nullptr) owner_.free_readers_.push_back(reader_);
  }

  std::string take_printed() override {
    PrintReader* const reader = reader_;
    return reader == nullptr ? std::string() : reader->take();
  }

  std::string failed_asserts() override {
    AssertArea* const area = area_;
    if (area == nullptr || std::atomic_ref(area->failed).load() == 0) return {};
    const std::lock_guard lock(mutex_);
    std::string text;
    if (releases_ > 0) return text;
    for (kernels::AssertLine& line : area->lines) {
      if (std::atomic_ref(line.complete).load() == 0) continue;
      text += FailedAssert{text_in(line.text), text_in(line.file), text_in(line.function),
                           line.line,          line.block,         line.thread}
                  .format();
    }
    return text;
  }

  Lease release() override {
    const std::lock_guard lock(mutex_);
    if (releases_++ == 0 && area_ != nullptr) let_threads_leave(*area_);
    return make_lease([this] {
      const std::lock_guard ending(mutex_);
      if (--releases_ == 0 && area_ != nullptr) rearm(*area_);
    });
  }

  void fill_in(kernels::OutputTag& tag, const TagParameter& parameter) {
    if ((parameter.asserts && area_ == nullptr) || (parameter.prints && reader_ == nullptr))
      take_memory(parameter);
    if (parameter.asserts) tag.asserts = area_;
    if (parameter.prints) tag.prints = &reader_.load()->ring();
    while (tag.launch == 0) tag.launch = ++launches_;
  }

 private:
  static void let_threads_leave(AssertArea& area) { std::atomic_ref(area.phase).fetch_or(1); }

  void take_memory(const TagParameter& parameter) {
    const std::lock_guard lock(mutex_);
    if (parameter.prints && reader_ == nullptr) reader_ = owner_.take_reader();
    if (!parameter.asserts || area_ != nullptr) return;
    AssertArea* const area = owner_.take_area();
    if (releases_ > 0) let_threads_leave(*area);
    area_ = area;
  }

  Outputs& owner_;
  std::mutex mutex_;
  std::atomic<AssertArea*> area_ = nullptr;
  std::atomic<PrintReader*> reader_ = nullptr;
  std::atomic<std::uint32_t> launches_ = 0;
  std::size_t releases_ = 0;
};

// The counters are zeroed only now: later, that work could queue behind a kernel that stays.
Outputs::Outputs() {
  constexpr std::string_view kAction = "allocate the counters for kernels' output";
  constexpr std::size_t kBytes = kMaxOutputs * sizeof(kernels::OutputCounters);
  CUdeviceptr counters = 0;
  check(api().cuMemAlloc(&counters, kBytes), kAction);
  check(api().cuMemsetD8Async(counters, 0, kBytes, CU_STREAM_LEGACY), kAction);
  check(api().cuStreamSynchronize(CU_STREAM_LEGACY), kAction);
  counters_ = reinterpret_cast<kernels::OutputCounters*>(counters);
}

std::unique_ptr<KernelOutput> Outputs::create() { return std::make_unique<Output>(*this); }

kernels::OutputTag Outputs::tag_for(KernelOutput* output, const TagParameter& parameter) {
  kernels::OutputTag tag{.mark = kernels::OutputTag::kMark ^ parameter.offset};
  if (output != nullptr) static_cast<Output&>(*output).fill_in(tag, parameter);
  return tag;
}

template <class Pinned>
Pinned* Outputs::pin_new(std::size_t index) const {
  if (index >= kMaxOutputs) {
    throw Failure(Code::kLimit, "at most ", kMaxOutputs,
                  " sessions can have kernels that print or assert");
  }
  // The pages are made here, as the driver would make them under its lock.
  void* const memory = mmap(nullptr, sizeof(Pinned), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (memory == MAP_FAILED) throw Failure::system("allocate memory for kernels' output");
  const CUresult result =
      api().cuMemHostRegister(memory, sizeof(Pinned), CU_MEMHOSTREGISTER_DEVICEMAP);
  if (result != CUDA_SUCCESS) munmap(memory, sizeof(Pinned));
  check(result, "pin memory for kernels' output");
  auto* const pinned = static_cast<Pinned*>(memory);
  pinned->counters = counters_ + index;
  return pinned;
}

AssertArea* Outputs::take_area() {
  const std::lock_guard lock(mutex_);
  if (free_areas_.empty()) {
    free_areas_.push_back(pin_new<AssertArea>(areas_));
    ++areas_;
  }
  AssertArea* const area = free_areas_.back();
  free_areas_.pop_back();
  return area;
}

PrintReader* Outputs::take_reader() {
  const std::lock_guard lock(mutex_);
  if (free_readers_.empty())
    return &readers_.emplace_back(*pin_new<kernels::PrintRing>(readers_.size()));
  PrintReader* const reader = free_readers_.back();
  free_readers_.pop_back();
  return reader;
}

}  // namespace ctxbroker::broker::cuda
