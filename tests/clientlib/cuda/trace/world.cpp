#include "tests/clientlib/cuda/trace/world.hpp"

#include <cstring>
#include <string_view>

namespace ctxbroker::test {
namespace {

/// A context costs NVIDIA's driver half a second, so few seeds create one.
constexpr unsigned kSeedsPerCreatedContext = 20;
constexpr std::size_t kHostPage = 4096;

std::string hash_of(const std::vector<std::uint8_t>& bytes) {
  const std::string_view text(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  return "bytes " + std::to_string(std::hash<std::string_view>()(text));
}

std::vector<Memory*> all_of(const Work& work) {
  std::vector<Memory*> all = work.written;
  all.insert(all.end(), work.read.begin(), work.read.end());
  return all;
}

}  // namespace

std::string Memory::words() const {
  static constexpr std::array kNames = {"device", "pitched",    "pooled",  "mapped",
                                        "pinned", "registered", "pageable"};
  return kNames.at(static_cast<std::size_t>(kind));
}

// Its order with other threads passes through the broker, where ThreadSanitizer cannot see.
[[gnu::no_sanitize("thread")]] void HostEdit::apply() const {
  for (std::size_t i = 0; i < count; ++i) bytes[i] = static_cast<std::uint8_t>(bytes[i] * 5 + salt);
}

World::World(unsigned seed) : random_(seed), own_context_(seed % kSeedsPerCreatedContext == 1) {
  MUST(cuInit, 0);
  // Never released, so the later seeds of this process find it ready.
  MUST(cuDevicePrimaryCtxRetain, &context, 0);
  MUST(cuCtxSetCurrent, context);
  if (own_context_) MUST(cuCtxCreate, &context, nullptr, 0, 0);
  MUST(cuModuleLoadData, &module_, image().data());
  MUST(cuModuleGetFunction, &mix, module_, "mix");
  MUST(cuModuleGetFunction, &linger, module_, "linger");
  // Left to the first launch, a load would wait for running work and so hide a missed ordering.
  for (CUfunction function : {mix, linger}) MUST(cuFuncLoad, function);
  MUST(cuMemPoolCreate, &pool_, &kPool);
  MUST(cuEventCreate, &events_[0], CU_EVENT_DEFAULT);
  MUST(cuEventCreate, &events_[1], CU_EVENT_DISABLE_TIMING);
  MUST(cuEventCreate, &events_[2], CU_EVENT_BLOCKING_SYNC);
  queues_ = {{one_in(2) ? nullptr : CU_STREAM_LEGACY, "the legacy stream"},
             {CU_STREAM_PER_THREAD, "the per-thread stream"}};
  order_.set_blocking(kPerThread, true);
  for (const bool blocking : {true, true, false, false}) add_stream(blocking);
  allocate(Kind::kPlain);
  for (std::size_t kind = 0; kind < kKinds; ++kind) allocate(static_cast<Kind>(kind));
}

void World::finish() {
  for (Memory& memory : memories_) {
    verify(memory);
    release(memory);
  }
  wait_for_context();
  for (std::size_t stream = kFirstCreated; stream < queues_.size(); ++stream) {
    if (queues_[stream].alive) MUST(cuStreamDestroy, queues_[stream].handle);
  }
  for (CUevent event : events_) MUST(cuEventDestroy, event);
  MUST(cuMemPoolDestroy, pool_);
  MUST(cuModuleUnload, module_);
  if (own_context_) MUST(cuCtxDestroy, context);
}

Memory* World::pick(const std::function<bool(const Memory&)>& fits,
                    const std::vector<Memory*>& taken) {
  std::vector<Memory*> choices;
  for (Memory& memory : memories_) {
    // A graph would read or write pageable memory at a time that CUDA does not define.
    if (capturing() && memory.kind == Kind::kPageable) continue;
    if (fits(memory) && std::ranges::count(taken, &memory) == 0) choices.push_back(&memory);
  }
  return choices.empty() ? nullptr : choices[below(choices.size())];
}

std::size_t World::pick_stream(std::size_t first) {
  if (capture_) return one_in(2) ? capture_->origin : capture_->side;
  for (;;) {
    const std::size_t stream = between(first, queues_.size() - 1);
    if (queues_[stream].alive) return stream;
  }
}

void World::add_stream(bool blocking) {
  const unsigned flags = blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
  CUstream stream = nullptr;
  if (one_in(2)) {
    MUST(cuStreamCreate, &stream, flags);
  } else {
    MUST(cuStreamCreateWithPriority, &stream, flags, -static_cast<int>(below(3)));
  }
  order_.set_blocking(queues_.size(), blocking);
  queues_.push_back({stream, blocking ? "a blocking stream" : "a non-blocking stream"});
}

void World::replace_stream() {
  if (queues_.size() == Order::kMaxStreams) return;
  const std::size_t stream = pick_stream(kFirstCreated);
  MUST(cuStreamDestroy, queues_[stream].handle);
  queues_[stream].alive = false;
  order_.set_blocking(stream, false);
  add_stream(one_in(2));
}

/// The buffer lies half in one piece of physical memory and half in the next.
CUdeviceptr World::map_across_pages(std::size_t size) {
  CUdeviceptr range = 0;
  MUST(cuMemAddressReserve, &range, 2 * kPage, 0, 0, 0);
  for (const CUdeviceptr page : {range, range + kPage}) {
    CUmemGenericAllocationHandle handle = 0;
    MUST(cuMemCreate, &handle, kPage, &kPhysical, 0);
    MUST(cuMemMap, page, kPage, 0, handle, 0);
    MUST(cuMemRelease, handle);
  }
  MUST(cuMemSetAccess, range, 2 * kPage, &kReadWrite, 1);
  return range + kPage - size / 512 * 256;
}

void World::allocate(Kind kind) {
  // Small copies travel in the ring, and larger ones through one or more pieces of staging.
  const std::size_t most = one_in(40) ? 2 * kPage - 1024 : one_in(4) ? 300'000 : 9000;
  // Odd, so that a byte past the end is still within the driver's rounding and cannot fault.
  const std::size_t size = between(kMinBytes, most) | 1;
  Memory& memory = memories_.emplace_back(Memory{kind, 0, std::vector<std::uint8_t>(size)});
  for (std::size_t i = 0; i < size; i += 8) {
    const std::uint64_t word = random_();
    std::memcpy(&memory.model[i], &word, std::min(sizeof word, size - i));
  }

  const std::size_t stream = pick_stream();
  void* host = nullptr;
  std::size_t pitch = 0;
  switch (kind) {
    case Kind::kPlain:
      MUST(cuMemAlloc, &memory.address, size);
      break;
    case Kind::kPitched:
      MUST(cuMemAllocPitch, &memory.address, &pitch, size / 4 + 1, 4, 4U << below(3));
      break;
    case Kind::kPooled:
      if (one_in(2)) {
        MUST(cuMemAllocAsync, &memory.address, size, queues_[stream].handle);
      } else {
        MUST(cuMemAllocFromPoolAsync, &memory.address, size, pool_, queues_[stream].handle);
      }
      break;
    case Kind::kMapped:
      memory.address = map_across_pages(size);
      break;
    case Kind::kPinned:
      if (one_in(2)) {
        MUST(cuMemAllocHost, &host, size);
      } else {
        MUST(cuMemHostAlloc, &host, size, static_cast<unsigned>(below(4)));
      }
      break;
    case Kind::kRegistered:
    case Kind::kPageable:
      host = std::aligned_alloc(kHostPage, (size / kHostPage + 1) * kHostPage);
      if (kind == Kind::kRegistered) MUST(cuMemHostRegister, host, size, 0);
      break;
  }
  if (memory.on_host()) {
    memory.address = address_of(std::memcpy(host, memory.model.data(), size));
  } else {
    MUST(cuMemcpyHtoDAsync, memory.address, memory.model.data(), size, queues_[stream].handle);
    memory.last_use = order_.enqueue(stream);
  }
}

void World::release(Memory& memory) {
  if (memory.kind == Kind::kPooled && !one_in(4)) {
    const std::size_t stream = pick_stream();
    order_before_stream(memory, stream);
    MUST(cuMemFreeAsync, memory.address, queues_[stream].handle);
    return;
  }
  // cuMemFree itself waits for the work that uses what cuMemAlloc gave.
  if (memory.kind != Kind::kPlain) order_before_host(memory);
  if (memory.kind == Kind::kMapped) {
    const CUdeviceptr range = memory.address / kPage * kPage;
    MUST(cuMemUnmap, range, kPage);
    MUST(cuMemUnmap, range + kPage, kPage);
    MUST(cuMemAddressFree, range, 2 * kPage);
  } else if (!memory.on_host()) {
    MUST(cuMemFree, memory.address);
  } else if (memory.kind == Kind::kPinned) {
    MUST(cuMemFreeHost, pointer_to(memory.address));
  } else {
    if (memory.kind == Kind::kRegistered) MUST(cuMemHostUnregister, pointer_to(memory.address));
    std::free(pointer_to(memory.address));
  }
}

void World::replace_memory() {
  Memory* const victim = pick([](const Memory&) { return true; });
  if (one_in(2)) verify(*victim);
  release(*victim);
  memories_.remove_if([&](const Memory& memory) { return &memory == victim; });
  allocate(static_cast<Kind>(below(kKinds)));
}

CUevent World::record(std::size_t stream) {
  CUevent event = events_[below(events_.size())];
  MUST(cuEventRecord, event, queues_[stream].handle);
  return event;
}

void World::link(std::size_t earlier, std::size_t later) {
  CUevent event = record(earlier);
  MUST(cuStreamWaitEvent, queues_[later].handle, event, 0);
  if (!capture_) order_.wait(later, order_.record(earlier));
}

void World::wait_for_stream(std::size_t stream) {
  MUST(cuStreamSynchronize, queues_[stream].handle);
  order_.synchronize(stream);
  trace_code({"cuStreamQuery", queues_[stream].words + ", just synchronized"},
             [&] { return CU(cuStreamQuery)(queues_[stream].handle); });
}

void World::wait_for_event(std::size_t stream) {
  CUevent event = record(stream);
  if (one_in(2)) {
    MUST(cuEventSynchronize, event);
  } else {
    must("cuEventQuery", "until it is ready", [&] {
      CUresult code = CUDA_ERROR_NOT_READY;
      while (code == CUDA_ERROR_NOT_READY) code = CU(cuEventQuery)(event);
      return code;
    });
  }
  order_.synchronize(order_.record(stream));
  const bool timed = event != events_[1];
  float milliseconds = 0;
  trace_code({"cuEventElapsedTime", timed ? "a finished event" : "an event without timing", "",
              timed ? "SUCCESS" : "INVALID_HANDLE"},
             [&] { return CU(cuEventElapsedTime)(&milliseconds, event, event); });
}

void World::wait_for_context() {
  MUST(cuCtxSynchronize);
  order_.synchronize_all();
}

void World::order_before_host(const Memory& memory) {
  if (order_.finished(memory.last_use)) return;
  const std::size_t stream = memory.last_use.stream;
  if (!queues_[stream].alive || one_in(8)) {
    wait_for_context();
  } else if (order_.precedes(memory.last_use, Order::kLegacy) && one_in(3)) {
    wait_for_event(Order::kLegacy);
  } else if (one_in(2)) {
    wait_for_event(stream);
  } else {
    wait_for_stream(stream);
  }
}

void World::order_before_stream(const Memory& memory, std::size_t stream) {
  if (order_.precedes(memory.last_use, stream)) return;
  if (queues_[memory.last_use.stream].alive && !one_in(8)) {
    link(memory.last_use.stream, stream);
  } else {
    order_before_host(memory);
  }
}

void World::submit(const Work& work) {
  if (capture_) return submit_captured(work);
  const std::vector<Memory*> used = all_of(work);
  // The calling thread may itself touch pageable memory, or copy from the host to the host.
  const auto on_host = [](const Memory* memory) { return memory->on_host(); };
  const bool host_to_host =
      std::ranges::any_of(work.written, on_host) && std::ranges::any_of(work.read, on_host);
  for (const Memory* memory : used) {
    if (memory->kind == Kind::kPageable || host_to_host) order_before_host(*memory);
    order_before_stream(*memory, work.stream);
  }
  const std::size_t place = steps_traced();
  trace_code(work.step, work.call);
  if (!work.effect) return;
  work.effect();
  const Order::Point point = order_.enqueue(work.stream);
  for (Memory* memory : used) memory->last_use = point;
  for (Memory* memory : work.written) {
    memory->last_write = work.step.call + " (" + work.step.words + ")";
    memory->writes += " " + std::to_string(place);
  }
}

void World::verify(Memory& memory) {
  std::vector<std::uint8_t> actual(memory.size());
  if (memory.on_host()) {
    order_before_host(memory);
    std::memcpy(actual.data(), pointer_to(memory.address), actual.size());
  } else {
    order_before_stream(memory, Order::kLegacy);
    MUST(cuMemcpyDtoH, actual.data(), memory.address, actual.size());
    order_.enqueue(Order::kLegacy);
    order_.synchronize(Order::kLegacy);
  }
  trace({"contents", memory.words() + " memory, last written by " + memory.last_write,
         "written in steps" + memory.writes, hash_of(memory.model)},
        [&] { return hash_of(actual); });
  memory.writes.clear();
  if (actual == memory.model) return;
  // Untraced, so that the steps stay the same as another driver's.
  CU(cuCtxSynchronize)();
  CU(cuMemcpy)(memory.address, address_of(memory.model.data()), memory.size());
  CU(cuCtxSynchronize)();
}

void World::submit_captured(const Work& work) {
  const std::size_t other = work.stream == capture_->origin ? capture_->side : capture_->origin;
  bool linked = work.stream == capture_->side && !capture_->forked;
  capture_->forked |= linked;
  for (const Memory* memory : all_of(work)) {
    const auto [entry, first_use] = capture_->last_stream.try_emplace(memory, work.stream);
    linked |= !first_use && entry->second == other;
    entry->second = work.stream;
  }
  if (linked) link(other, work.stream);
  Step step = work.step;
  step.words += ", captured";
  trace_code(step, work.call);
  capture_->work.push_back(work);
}

void World::capture(const std::function<void()>& body) {
  const std::size_t origin = pick_stream(kPerThread);
  std::size_t side = origin;
  while (side == origin) side = pick_stream(kFirstCreated);
  const auto mode = static_cast<CUstreamCaptureMode>(below(3));
  MUST(cuStreamBeginCapture, queues_[origin].handle, mode);
  capture_ = Capture{origin, side};
  body();
  if (capture_->forked) link(side, origin);
  const std::vector<Work> captured = std::move(capture_->work);
  capture_.reset();

  CUgraph graph = nullptr;
  MUST(cuStreamEndCapture, queues_[origin].handle, &graph);
  if (one_in(3)) {
    CUgraph original = graph;
    MUST(cuGraphClone, &graph, original);
    MUST(cuGraphDestroy, original);
  }
  trace({"cuGraphGetNodes", "a captured graph", "", std::to_string(captured.size())}, [&] {
    std::size_t count = 0;
    const CUresult code = CU(cuGraphGetNodes)(graph, nullptr, &count);
    return code == CUDA_SUCCESS ? std::to_string(count) : name_of(code);
  });
  CUgraphExec executable = nullptr;
  MUST(cuGraphInstantiate, &executable, graph, 0);
  MUST(cuGraphDestroy, graph);
  for (std::size_t count = between(1, 3); count > 0; --count) launch_graph(executable, captured);
  MUST(cuGraphExecDestroy, executable);
}

void World::launch_graph(CUgraphExec graph, const std::vector<Work>& captured) {
  const std::size_t stream = pick_stream();
  Work launch{{"cuGraphLaunch", "on " + queues_[stream].words}, stream};
  for (const Work& work : captured) {
    launch.written.insert(launch.written.end(), work.written.begin(), work.written.end());
    launch.read.insert(launch.read.end(), work.read.begin(), work.read.end());
  }
  launch.call = [&] { return CU(cuGraphLaunch)(graph, queues_[stream].handle); };
  launch.effect = [&] {
    for (const Work& work : captured) work.effect();
  };
  submit(launch);
}

}  // namespace ctxbroker::test
