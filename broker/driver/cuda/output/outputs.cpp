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

/// Zeroed, and pinned for good. `existing` is how many there are.
template <class Pinned>
Pinned& pin_new(std::size_t existing) {
  if (existing >= Outputs::kMaxOutputs) {
    throw Failure(Code::kLimit, "at most ", Outputs::kMaxOutputs,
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
  return *static_cast<Pinned*>(memory);
}

template <class T>
T* take_last(std::vector<T*>& list) {
  T* const last = list.back();
  list.pop_back();
  return last;
}

}  // namespace

class Outputs::Output : public KernelOutput {
 public:
  explicit Output(Outputs& owner) : owner_(owner) {}
  Output(const Output&) = delete;
  ~Output() override {
    if (asserts_ != nullptr) rearm(asserts_.load()->area);
    std::ignore = Output::take_printed();
    const std::lock_guard lock(owner_.mutex_);
    if (asserts_ != nullptr) owner_.free_asserts_.push_back(asserts_);
    if (reader_ != nullptr) owner_.free_readers_.push_back(reader_);
  }

  std::string take_printed() override {
    PrintReader* const reader = reader_;
    return reader == nullptr ? std::string() : reader->take();
  }

  std::string failed_asserts() override {
    const Asserts* const asserts = asserts_;
    if (asserts == nullptr || std::atomic_ref(asserts->area.failed).load() == 0) return {};
    const std::lock_guard lock(mutex_);
    std::string text;
    if (releases_ > 0) return text;
    for (kernels::AssertLine& line : asserts->area.lines) {
      if (std::atomic_ref(line.complete).load() == 0) continue;
      text += AssertReport{text_in(line.text), text_in(line.file), text_in(line.function),
                           line.line,          line.block,         line.thread}
                  .format();
    }
    return text;
  }

  Lease release() override {
    const std::lock_guard lock(mutex_);
    if (releases_++ == 0 && asserts_ != nullptr) let_threads_leave(asserts_.load()->area);
    return make_lease([this] {
      const std::lock_guard ending(mutex_);
      if (--releases_ == 0 && asserts_ != nullptr) rearm(asserts_.load()->area);
    });
  }

  void fill_in(kernels::OutputTag& tag, const TagParameter& parameter) {
    if ((parameter.asserts && asserts_ == nullptr) || (parameter.prints && reader_ == nullptr))
      take_memory(parameter);
    if (parameter.asserts) {
      tag.asserts = &asserts_.load()->area;
      tag.assert_counters = asserts_.load()->counters;
    }
    if (parameter.prints) tag.prints = &reader_.load()->ring();
    while (tag.launch == 0) tag.launch = ++launches_;
  }

 private:
  static void let_threads_leave(AssertArea& area) { std::atomic_ref(area.phase).fetch_or(1); }

  void take_memory(const TagParameter& parameter) {
    const std::lock_guard lock(mutex_);
    if (parameter.prints && reader_ == nullptr) reader_ = owner_.take_reader();
    if (!parameter.asserts || asserts_ != nullptr) return;
    Asserts* const asserts = owner_.take_asserts();
    if (releases_ > 0) let_threads_leave(asserts->area);
    asserts_ = asserts;
  }

  Outputs& owner_;
  std::mutex mutex_;
  std::atomic<Asserts*> asserts_ = nullptr;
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

Outputs::Asserts* Outputs::take_asserts() {
  const std::lock_guard lock(mutex_);
  if (!free_asserts_.empty()) return take_last(free_asserts_);
  const std::size_t index = asserts_.size();
  return &asserts_.emplace_back(Asserts{pin_new<AssertArea>(index), counters_ + index});
}

PrintReader* Outputs::take_reader() {
  const std::lock_guard lock(mutex_);
  if (!free_readers_.empty()) return take_last(free_readers_);
  auto& ring = pin_new<kernels::PrintRing>(readers_.size());
  ring.counters = counters_ + readers_.size();
  return &readers_.emplace_back(ring);
}

}  // namespace ctxbroker::broker::cuda
