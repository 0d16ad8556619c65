#include "broker/driver/cuda/streams.hpp"

#include "broker/driver/cuda/function.hpp"
#include "broker/driver/cuda/graph.hpp"
#include "broker/driver/cuda/module.hpp"
#include "broker/driver/cuda/textures.hpp"

namespace ctxbroker::broker::cuda {

class Streams::Event : public DriverEvent {
 public:
  Event(Streams& owner, bool timing, std::uint64_t stream)
      : owner_(owner), spares_(owner.spare_events_[timing ? 1 : 0]), stream_(stream) {
    if (const std::lock_guard lock(owner_.spare_mutex_); !spares_.empty()) {
      handle_ = spares_.back();
      spares_.pop_back();
      return;
    }
    check(api().cuEventCreate(&handle_, timing ? CU_EVENT_DEFAULT : CU_EVENT_DISABLE_TIMING),
          "create an event");
  }
  Event(const Event&) = delete;
  // Recording it again does not affect the waits that have been issued.
  ~Event() override {
    const std::lock_guard lock(owner_.spare_mutex_);
    spares_.push_back(handle_);
  }

  [[nodiscard]] bool finished() const override {
    return !held() && is_ready(api().cuEventQuery(handle_));
  }

  [[nodiscard]] float milliseconds_since(const DriverEvent& start) const override {
    float milliseconds = 0;
    check(
        api().cuEventElapsedTime(&milliseconds, static_cast<const Event&>(start).handle_, handle_),
        "time two events");
    return milliseconds;
  }

  [[nodiscard]] CUevent handle() const { return handle_; }
  [[nodiscard]] std::uint64_t stream() const { return stream_; }

 private:
  Streams& owner_;
  std::vector<CUevent>& spares_;
  std::uint64_t stream_;
  CUevent handle_ = nullptr;
};

class Streams::Stream : public DriverStream {
 public:
  Stream(Streams& owner, std::shared_ptr<Context> context, int priority)
      : owner_(owner), context_(std::move(context)), handle_(context_->create_stream(priority)) {}
  Stream(const Stream&) = delete;
  ~Stream() override { context_->destroy_stream(handle_); }

  DriverProgressRef record_progress() override {
    if (!progress_) progress_ = owner_.progress_words_.take();
    return progress_ ? progress_->record(handle_) : record(false);
  }

  DriverEventRef record(bool timing) override {
    auto event = std::make_shared<Event>(owner_, timing, serial_);
    record_created(*event);
    return event;
  }

  std::shared_ptr<DriverEvent> create_event() override {
    return std::make_shared<Event>(owner_, false, serial_);
  }

  void record_created(const DriverEvent& event) override {
    check(api().cuEventRecord(native_handle(event), handle_), "record an event");
  }

  DriverFunction* own_kernel(const std::string& name) override {
    std::unique_ptr<DriverFunction>& kernel = own_kernels_[name];
    if (!kernel) kernel = owner_.own_kernel(name);
    return kernel.get();
  }

  void wait(const DriverEvent& event) override {
    const auto& awaited = static_cast<const Event&>(event);
    if (awaited.stream() == serial_) return;
    check(api().cuStreamWaitEvent(handle_, awaited.handle(), 0), "wait for an event");
  }

  [[nodiscard]] bool idle() const override { return is_ready(api().cuStreamQuery(handle_)); }

  void launch(DriverFunction& function, const ipc::LaunchShape& shape, Bytes parameters) override {
    auto& kernel = static_cast<Function&>(function);
    const LaunchConfig launch(kernel.with_required_clusters(shape), handle_);
    const Function::Hold hold = kernel.prepare(shape);
    check(api().cuLaunchKernelEx(&launch.config, kernel.handle(), kernel.point_into(parameters),
                                 nullptr),
          "launch a kernel");
  }

  void copy(const ipc::Box& box) override {
    if (auto plan = owner_.plan_within_host(box)) return launch_own(std::move(*plan));
    for (const ipc::Box& part : owner_.pinned_.split(box)) {
      const CUDA_MEMCPY3D description = describe(part);
      check(api().cuMemcpy3DAsync(&description, handle_), "copy");
    }
  }

  void copy(DriverArray& array, const ipc::ArrayCopy& how) override {
    cuda::copy(array, how, handle_);
  }

  void launch_graph(DriverGraph& graph) override {
    check(api().cuGraphLaunch(static_cast<Graph&>(graph).executable(), handle_), "launch a graph");
  }

  void copy(Address to, Address from, std::uint64_t size) override {
    if (auto plan = owner_.plan_within_host({{to}, {from}, size, 1, 1}))
      return launch_own(std::move(*plan));
    const PinnedRanges& pinned = owner_.pinned_;
    for (std::uint64_t done = 0, part = 0; done < size; done += part) {
      part = pinned.before_edge(from + done, pinned.before_edge(to + done, size - done));
      check(api().cuMemcpyAsync(to + done, from + done, part, handle_), "copy");
    }
  }

  // Up to 64 KiB travel in the GPU's command buffer, so this does not wait for the stream.
  void write(Address to, Bytes data) override {
    while (!data.empty()) {
      const Bytes part = ipc::take_bytes(data, owner_.pinned_.before_edge(to, data.size()));
      check(api().cuMemcpyHtoDAsync(to, part.data(), part.size(), handle_), "copy");
      to += part.size();
    }
  }

  void fill(const ipc::Fill& fill) override {
    if (fill.rows == 1) {
      launch_own(kernels::plan_for_gpu(kernels::Fill{fill.to, fill.count, fill.value, fill.width},
                                       owner_.multiprocessors_));
      return;
    }
    for (const ipc::Fill& part : owner_.pinned_.split(fill)) {
      const auto with = [&](auto memset) {
        return memset(part.to, part.pitch, part.value, part.count, part.rows, handle_);
      };
      check(part.width == 1   ? with(api().cuMemsetD2D8Async)
            : part.width == 2 ? with(api().cuMemsetD2D16Async)
                              : with(api().cuMemsetD2D32Async),
            "fill");
    }
  }

  void run(const kernels::Collective& collective) override {
    launch_own(kernels::plan_for_gpu(collective, owner_.multiprocessors_));
  }

  [[nodiscard]] CUstream handle() const { return handle_; }

 private:
  void launch_own(kernels::GpuLaunch plan) {
    std::size_t size = plan.parameters.size();
    std::array extra{CU_LAUNCH_PARAM_BUFFER_POINTER, static_cast<void*>(plan.parameters.data()),
                     CU_LAUNCH_PARAM_BUFFER_SIZE, static_cast<void*>(&size), CU_LAUNCH_PARAM_END};
    check(api().cuLaunchKernel(owner_.kernel(plan.kernel), plan.blocks_x, plan.blocks_y, 1,
                               plan.threads, 1, 1, 0, handle_, nullptr, extra.data()),
          "launch one of the broker's kernels");
  }

  Streams& owner_;
  std::shared_ptr<Context> context_;
  CUstream handle_;
  std::uint64_t serial_ = owner_.next_serial_++;
  std::shared_ptr<ProgressWords::Word> progress_;
  std::map<std::string, std::unique_ptr<DriverFunction>> own_kernels_;
};

Streams::Streams(unsigned multiprocessors, const PinnedRanges& pinned)
    : multiprocessors_(multiprocessors),
      pinned_(pinned),
      source_{.images = {{kernels::gpu_image().begin(), kernels::gpu_image().end()}}} {
  JitLog log;
  module_ = load_module(source_, log);
  module_->place();
  for (const std::string& name : kernels::gpu_kernel_names()) {
    kernels_[name] = module_->function(name);
  }
}

CUfunction Streams::kernel(const std::string& name) const {
  return static_cast<const Function&>(*kernels_.at(name)).handle();
}

std::unique_ptr<DriverFunction> Streams::own_kernel(const std::string& name) const {
  return kernels_.at(name)->copy();
}

std::optional<kernels::GpuLaunch> Streams::plan_within_host(const ipc::Box& box) const {
  const auto& [to, from, width, height, depth] = box;
  if (!pinned_.contains(to.address) || !pinned_.contains(from.address)) return std::nullopt;
  return kernels::plan_for_gpu(kernels::BoxCopy{{to.address, to.pitch, to.rows},
                                                {from.address, from.pitch, from.rows},
                                                width,
                                                height,
                                                depth},
                               multiprocessors_);
}

std::unique_ptr<DriverStream> Streams::create(std::shared_ptr<Context> context, int priority) {
  return std::make_unique<Stream>(*this, std::move(context), priority);
}

CUstream Streams::native_handle(DriverStream& stream) {
  return static_cast<Stream&>(stream).handle();
}

CUevent Streams::native_handle(const DriverEvent& event) {
  return static_cast<const Event&>(event).handle();
}

// The pools never shrink, so it is enough to have had that many graphs once.
void Streams::grow_pools(PoolUse more) const noexcept {
  kernels::GpuLaunch plan = kernels::plan_for_gpu(kernels::Fill{0, 1, 0, 1}, multiprocessors_);
  std::size_t size = plan.parameters.size();
  std::array extra{CU_LAUNCH_PARAM_BUFFER_POINTER, static_cast<void*>(plan.parameters.data()),
                   CU_LAUNCH_PARAM_BUFFER_SIZE, static_cast<void*>(&size), CU_LAUNCH_PARAM_END};
  const CUDA_KERNEL_NODE_PARAMS never_run{
      kernel(plan.kernel), 1, 1, 1, plan.threads, 1, 1, 0, nullptr, extra.data()};
  std::vector<CUgraphExec> made;
  const auto instantiate = [&](std::size_t graphs, std::size_t nodes) {
    CUgraph chain = nullptr;
    if (graphs * nodes == 0 || api().cuGraphCreate(&chain, 0) != CUDA_SUCCESS) return;
    CUgraphNode last = nullptr;
    for (std::size_t i = 0; i < nodes; ++i) {
      CUgraphNode before = last;
      api().cuGraphAddKernelNode(&last, chain, &before, i > 0 ? 1 : 0, &never_run);
    }
    CUgraphExec executable = nullptr;
    for (; graphs > 0 && api().cuGraphInstantiateWithFlags(&executable, chain, 0) == CUDA_SUCCESS;
         --graphs)
      made.push_back(executable);
    api().cuGraphDestroy(chain);
  };
  instantiate(more.queues, 1);
  instantiate(1, more.nodes);
  for (CUgraphExec executable : made) api().cuGraphExecDestroy(executable);
}

}  // namespace ctxbroker::broker::cuda
