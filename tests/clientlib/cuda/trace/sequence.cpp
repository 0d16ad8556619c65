// The calls from which a random sequence is drawn, each with its effect on the model.
#include <cstring>

#include "tests/clientlib/cuda/trace/world.hpp"

/// Makes `work` a call of `function`.
#define CALL(work, function, ...) \
  ((work).step.call = #function, (work).call = [&] { return CU(function)(__VA_ARGS__); })

namespace ctxbroker::test {
namespace {

constexpr int kChoicesPerSeed = 150;

bool anywhere(const Memory& /*memory*/) { return true; }
bool on_device(const Memory& memory) { return !memory.on_host(); }
bool plain(const Memory& memory) { return memory.kind == Kind::kPlain; }
bool pinned(const Memory& memory) { return memory.kind == Kind::kPinned; }
bool kernels_reach(const Memory& memory) { return on_device(memory) || pinned(memory); }

template <class... Numbers>
std::string numbers(const char* label, Numbers... values) {
  return (label + ... + (" " + std::to_string(values))) + "; ";
}

/// Where a call runs: on a stream, or as the form that takes none.
struct Place {
  explicit Place(World& world)
      : async(world.capturing() || !world.one_in(3)),
        stream(async ? world.pick_stream() : Order::kLegacy),
        handle(world.queue(stream).handle),
        words(async ? ", on " + world.queue(stream).words : "") {}

  bool async;
  std::size_t stream;
  CUstream handle;
  std::string words;
};

struct Ends {
  Memory* to = nullptr;
  Memory* from = nullptr;

  explicit operator bool() const { return to != nullptr && from != nullptr; }
  [[nodiscard]] std::string words() const { return from->words() + " to " + to->words(); }
};

Ends pick_ends(World& world, std::vector<Memory*> taken = {}) {
  Memory* const to = world.pick(anywhere, taken);
  if (to == nullptr) return {};
  taken.push_back(to);
  // A copy from the host to the host is not stream work, so no graph can hold it.
  return {to, world.pick(world.capturing() && to->on_host() ? on_device : anywhere, taken)};
}

/// One end of a copy of rows and layers.
struct Box {
  Memory* memory = nullptr;
  std::size_t offset = 0, x = 0, y = 0, z = 0, pitch = 0, rows = 0;

  [[nodiscard]] CUdeviceptr base() const { return memory->address + offset; }
  [[nodiscard]] std::size_t start(std::size_t row = 0, std::size_t layer = 0) const {
    return offset + ((z + layer) * rows + y + row) * pitch + x;
  }
  [[nodiscard]] std::string detail() const {
    return numbers("offset x y z pitch rows", offset, x, y, z, pitch, rows);
  }
};

struct Copy {
  Box to, from;
  std::size_t width = 0, height = 1, depth = 1;

  void operator()() const {
    for (std::size_t layer = 0; layer < depth; ++layer) {
      for (std::size_t row = 0; row < height; ++row) {
        std::memcpy(&to.memory->model[to.start(row, layer)],
                    &from.memory->model[from.start(row, layer)], width);
      }
    }
  }
  [[nodiscard]] std::string detail() const {
    return numbers("extent", width, height, depth) + "from " + from.detail() + "to " + to.detail();
  }
};

Copy flat(World& world, const Ends& ends) {
  const std::size_t most = std::min(ends.to->size(), ends.from->size());
  const std::size_t width = world.one_in(4) ? most : world.between(1, most);
  return {{ends.to, world.between(0, ends.to->size() - width)},
          {ends.from, world.between(0, ends.from->size() - width)},
          width};
}

Copy boxed(World& world, const Ends& ends, bool layered) {
  Copy copy{
      {ends.to}, {ends.from}, SIZE_MAX, world.between(1, 5), layered ? world.between(1, 3) : 1};
  for (Box* box : {&copy.to, &copy.from}) {
    box->offset = world.below(64);
    box->x = world.below(4);
    box->y = world.below(3);
    box->z = layered ? world.below(3) : 0;
    box->rows = box->y + copy.height + world.below(2);
    box->pitch = (box->memory->size() - box->offset) / ((box->z + copy.depth) * box->rows);
    copy.width = std::min(copy.width, world.between(1, box->pitch - box->x));
  }
  for (Box* box : {&copy.to, &copy.from}) {
    box->pitch =
        world.between(box->x + copy.width, world.one_in(4) ? box->x + copy.width : box->pitch);
  }
  return copy;
}

Work work_of(const Place& place, const Ends& ends, const Copy& copy) {
  return {{"", ends.words() + place.words, copy.detail()},
          place.stream,
          {ends.to},
          {ends.from},
          {},
          copy};
}

void copy_flat(World& world) {
  const Ends ends = pick_ends(world);
  if (!ends) return;
  const Place place(world);
  const Copy copy = flat(world, ends);
  Work work = work_of(place, ends, copy);
  const CUdeviceptr to = copy.to.base();
  const CUdeviceptr from = copy.from.base();
  const std::size_t size = copy.width;
  CUcontext context = world.context;
  if (world.one_in(3) || (ends.to->on_host() && ends.from->on_host())) {
    place.async ? CALL(work, cuMemcpyAsync, to, from, size, place.handle)
                : CALL(work, cuMemcpy, to, from, size);
  } else if (ends.from->on_host()) {
    place.async ? CALL(work, cuMemcpyHtoDAsync, to, pointer_to(from), size, place.handle)
                : CALL(work, cuMemcpyHtoD, to, pointer_to(from), size);
  } else if (ends.to->on_host()) {
    place.async ? CALL(work, cuMemcpyDtoHAsync, pointer_to(to), from, size, place.handle)
                : CALL(work, cuMemcpyDtoH, pointer_to(to), from, size);
  } else if (!world.capturing() && world.one_in(3)) {
    place.async ? CALL(work, cuMemcpyPeerAsync, to, context, from, context, size, place.handle)
                : CALL(work, cuMemcpyPeer, to, context, from, context, size);
  } else {
    place.async ? CALL(work, cuMemcpyDtoDAsync, to, from, size, place.handle)
                : CALL(work, cuMemcpyDtoD, to, from, size);
  }
  world.submit(work);
}

/// Fills in the fields that CUDA's three descriptions of a copy share.
template <class Description>
Description describe(const Copy& copy, bool unified) {
  const auto type_of = [&](const Box& box) {
    if (unified) return CU_MEMORYTYPE_UNIFIED;
    return box.memory->on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  };
  Description out{};
  out.srcMemoryType = type_of(copy.from);
  out.dstMemoryType = type_of(copy.to);
  if (out.srcMemoryType == CU_MEMORYTYPE_HOST) {
    out.srcHost = pointer_to(copy.from.base());
  } else {
    out.srcDevice = copy.from.base();
  }
  if (out.dstMemoryType == CU_MEMORYTYPE_HOST) {
    out.dstHost = pointer_to(copy.to.base());
  } else {
    out.dstDevice = copy.to.base();
  }
  out.srcXInBytes = copy.from.x;
  out.srcY = copy.from.y;
  out.srcPitch = copy.from.pitch;
  out.dstXInBytes = copy.to.x;
  out.dstY = copy.to.y;
  out.dstPitch = copy.to.pitch;
  out.WidthInBytes = copy.width;
  out.Height = copy.height;
  if constexpr (!std::is_same_v<Description, CUDA_MEMCPY2D>) {
    out.srcZ = copy.from.z;
    out.srcHeight = copy.from.rows;
    out.dstZ = copy.to.z;
    out.dstHeight = copy.to.rows;
    out.Depth = copy.depth;
  }
  return out;
}

void copy_box(World& world) {
  const Ends ends = pick_ends(world);
  if (!ends) return;
  const Place place(world);
  const bool layered = world.one_in(2);
  const bool unified = world.one_in(3);
  const Copy copy = boxed(world, ends, layered);
  Work work = work_of(place, ends, copy);
  if (unified) work.step.words += ", as unified addresses";
  const auto rows = describe<CUDA_MEMCPY2D>(copy, unified);
  const auto layers = describe<CUDA_MEMCPY3D>(copy, unified);
  auto peers = describe<CUDA_MEMCPY3D_PEER>(copy, unified);
  peers.srcContext = peers.dstContext = world.context;
  if (layered && !world.capturing() && plain(*ends.to) && on_device(*ends.from)) {
    place.async ? CALL(work, cuMemcpy3DPeerAsync, &peers, place.handle)
                : CALL(work, cuMemcpy3DPeer, &peers);
  } else if (layered) {
    place.async ? CALL(work, cuMemcpy3DAsync, &layers, place.handle)
                : CALL(work, cuMemcpy3D, &layers);
  } else if (place.async) {
    CALL(work, cuMemcpy2DAsync, &rows, place.handle);
  } else if (ends.to->on_host() != ends.from->on_host()) {
    CALL(work, cuMemcpy2D, &rows);  // Within the device it may refuse an odd pitch.
  } else {
    CALL(work, cuMemcpy2DUnaligned, &rows);
  }
  world.submit(work);
}

CUmemcpy3DOperand operand_of(const Box& box) {
  CUmemcpy3DOperand operand{CU_MEMCPY_OPERAND_TYPE_POINTER};
  operand.op.ptr = {box.memory->address + box.start(), box.pitch, box.rows};
  return operand;
}

void copy_batch(World& world) {
  const bool layered = world.one_in(2);
  Work work{{}, world.pick_stream(World::kPerThread)};
  std::vector<Copy> copies;
  std::vector<CUdeviceptr> to, from;
  std::vector<std::size_t> sizes;
  std::vector<CUDA_MEMCPY3D_BATCH_OP> boxes;
  // The copies of a batch run in no order, so they share no buffer.
  std::vector<Memory*> taken;
  for (std::size_t count = world.between(1, 3); count > 0; --count) {
    const Ends ends = pick_ends(world, taken);
    const Copy& copy = copies.emplace_back(layered ? boxed(world, ends, true) : flat(world, ends));
    taken.insert(taken.end(), {ends.to, ends.from});
    work.written.push_back(ends.to);
    work.read.push_back(ends.from);
    work.step.detail += ends.words() + ": " + copy.detail();
    to.push_back(copy.to.base());
    from.push_back(copy.from.base());
    sizes.push_back(copy.width);
    boxes.push_back({operand_of(copy.from),
                     operand_of(copy.to),
                     {copy.width, copy.height, copy.depth},
                     CU_MEMCPY_SRC_ACCESS_ORDER_STREAM});
  }
  CUstream stream = world.queue(work.stream).handle;
  CUmemcpyAttributes attributes{CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  std::size_t first = 0;
  layered ? CALL(work, cuMemcpy3DBatchAsync, boxes.size(), boxes.data(), 0, stream)
          : CALL(work, cuMemcpyBatchAsync, to.data(), from.data(), sizes.data(), sizes.size(),
                 &attributes, &first, 1, stream);
  work.step.words = "on " + world.queue(work.stream).words;
  work.effect = [copies] {
    for (const Copy& copy : copies) copy();
  };
  world.submit(work);
}

void fill(World& world) {
  Memory* const memory = world.pick(world.capturing() ? on_device : kernels_reach);
  if (memory == nullptr) return;
  const Place place(world);
  const std::size_t unit = std::size_t{1} << world.below(3);
  const bool flat_fill = world.one_in(2);
  const std::size_t offset = world.below(32) * unit;
  const std::size_t rows = flat_fill ? 1 : world.between(1, 9);
  const std::size_t pitch = world.between(1, (memory->size() - offset) / rows / unit) * unit;
  const std::size_t count = world.between(1, pitch / unit);
  const auto value = static_cast<std::uint32_t>(world.below(std::size_t{1} << (8 * unit)));
  const CUdeviceptr to = memory->address + offset;
  Work work{{"", memory->words() + place.words,
             numbers("offset count rows pitch", offset, count, rows, pitch)},
            place.stream,
            {memory}};
  CUstream stream = place.handle;
  if (flat_fill && place.async) {
    if (unit == 1) CALL(work, cuMemsetD8Async, to, value, count, stream);
    if (unit == 2) CALL(work, cuMemsetD16Async, to, value, count, stream);
    if (unit == 4) CALL(work, cuMemsetD32Async, to, value, count, stream);
  } else if (flat_fill) {
    if (unit == 1) CALL(work, cuMemsetD8, to, value, count);
    if (unit == 2) CALL(work, cuMemsetD16, to, value, count);
    if (unit == 4) CALL(work, cuMemsetD32, to, value, count);
  } else if (place.async) {
    if (unit == 1) CALL(work, cuMemsetD2D8Async, to, pitch, value, count, rows, stream);
    if (unit == 2) CALL(work, cuMemsetD2D16Async, to, pitch, value, count, rows, stream);
    if (unit == 4) CALL(work, cuMemsetD2D32Async, to, pitch, value, count, rows, stream);
  } else {
    if (unit == 1) CALL(work, cuMemsetD2D8, to, pitch, value, count, rows);
    if (unit == 2) CALL(work, cuMemsetD2D16, to, pitch, value, count, rows);
    if (unit == 4) CALL(work, cuMemsetD2D32, to, pitch, value, count, rows);
  }
  work.effect = [=] {
    for (std::size_t row = 0; row < rows; ++row) {
      for (std::size_t i = 0; i < count; ++i) {
        std::memcpy(&memory->model[offset + row * pitch + i * unit], &value, unit);
      }
    }
  };
  world.submit(work);
}

struct MixArguments {
  CUdeviceptr to, from;
  std::uint32_t count, salt;
};

/// Breaks one of the limits that every GPU has, and says which.
const char* spoil(World& world, CUlaunchConfig& config) {
  switch (world.below(6)) {
    case 0:
      config.gridDimY = 0;
      return ", an empty grid";
    case 1:
      config.blockDimZ = 0;
      return ", an empty block";
    case 2:
      config.gridDimZ = 65536;
      return ", too deep a grid";
    case 3:
      config.blockDimX = config.blockDimY = 33;
      return ", too many threads";
    case 4:
      config.blockDimZ = 65;
      return ", too deep a block";
    default:
      config.sharedMemBytes = 48 * 1024 + 1;
      return ", too much shared memory";
  }
}

void launch(World& world) {
  Ends ends{world.pick(kernels_reach)};
  ends.from = world.pick(kernels_reach, {ends.to});
  if (!ends) return;
  const Copy span = flat(world, ends);
  const auto up_to = [&](std::size_t most) {
    return static_cast<unsigned>(world.between(1, most));
  };
  Work work{{"", ends.words()}, world.pick_stream(), {ends.to}, {ends.from}};
  work.step.words += ", on " + world.queue(work.stream).words;
  CUlaunchConfig shape{up_to(2), up_to(2), up_to(2), 31 + up_to(33), up_to(3), up_to(2)};
  shape.sharedMemBytes = world.one_in(4) ? up_to(4096) : 0;
  shape.hStream = world.queue(work.stream).handle;
  MixArguments values{span.to.base(), span.from.base(),
                      static_cast<std::uint32_t>(std::min<std::size_t>(span.width, 20'000)),
                      up_to(255)};
  const unsigned threads = shape.gridDimX * shape.gridDimY * shape.gridDimZ * shape.blockDimX *
                           shape.blockDimY * shape.blockDimZ;
  work.step.detail = numbers("count threads", values.count, threads);
  const bool valid = world.capturing() || !world.one_in(5);
  if (valid) {
    work.effect = [=] {
      for (std::size_t i = 0; i < values.count; ++i) {
        std::uint8_t& to = ends.to->model[span.to.offset + i];
        to = static_cast<std::uint8_t>(to * 3 + ends.from->model[span.from.offset + i] +
                                       values.salt + threads);
      }
    };
  } else {
    work.step.words = std::string("a bad shape") + spoil(world, shape);
    work.step.model = "INVALID_VALUE";
  }

  std::size_t size = sizeof values;
  void* list[] = {&values.to, &values.from, &values.count, &values.salt};
  void* packed[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &values, CU_LAUNCH_PARAM_BUFFER_SIZE, &size,
                    CU_LAUNCH_PARAM_END};
  const std::size_t form = world.below(valid ? 5 : 4);
  void** const arguments = form % 2 == 0 ? list : nullptr;
  void** const extra = form % 2 == 0 ? nullptr : packed;
  if (extra != nullptr) work.step.words += ", packed arguments";
  if (form < 2) {
    CALL(work, cuLaunchKernel, world.mix, shape.gridDimX, shape.gridDimY, shape.gridDimZ,
         shape.blockDimX, shape.blockDimY, shape.blockDimZ, shape.sharedMemBytes, shape.hStream,
         arguments, extra);
  } else if (form < 4) {
    CALL(work, cuLaunchKernelEx, &shape, world.mix, arguments, extra);
  } else {
    CALL(work, cuLaunchCooperativeKernel, world.mix, shape.gridDimX, shape.gridDimY, shape.gridDimZ,
         shape.blockDimX, shape.blockDimY, shape.blockDimZ, shape.sharedMemBytes, shape.hStream,
         arguments);
  }
  world.submit(work);
}

/// Holds a stream up, so that work which fails to wait for it overtakes it.
void delay(World& world) {
  Work work{{}, world.pick_stream()};
  CUstream stream = world.queue(work.stream).handle;
  auto microseconds = static_cast<std::uint32_t>(world.between(100, 1000));
  void* arguments[] = {&microseconds};
  CALL(work, cuLaunchKernel, world.linger, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr);
  work.step.words = "a delay, on " + world.queue(work.stream).words;
  work.effect = [] {};
  world.submit(work);
}

void host_function(World& world) {
  Memory* const memory = world.pick(pinned);
  if (memory == nullptr) return;
  const std::size_t count = world.between(1, World::kMinBytes);
  const auto salt = static_cast<std::uint8_t>(world.below(256));
  HostEdit* const edit = &world.host_edits.emplace_back(
      HostEdit{static_cast<std::uint8_t*>(pointer_to(memory->address)), count, salt});
  Work work{{}, world.pick_stream(), {memory}};
  work.step.words = "on " + world.queue(work.stream).words;
  CUstream stream = world.queue(work.stream).handle;
  const CUhostFn function = [](void* data) { static_cast<HostEdit*>(data)->apply(); };
  const CUstreamCallback callback = [](CUstream, CUresult code, void* data) {
    if (code == CUDA_SUCCESS) static_cast<HostEdit*>(data)->apply();
  };
  world.capturing() || world.one_in(2) ? CALL(work, cuLaunchHostFunc, stream, function, edit)
                                       : CALL(work, cuStreamAddCallback, stream, callback, edit, 0);
  work.effect = [=] { HostEdit{memory->model.data(), count, salt}.apply(); };
  world.submit(work);
}

/// A call that must fail and change nothing. Were it to succeed, it could not fault.
void misuse(World& world) {
  Memory* const memory = world.pick(plain);
  Memory* const other = world.pick(
      [&](const Memory& candidate) { return candidate.size() > World::kMinBytes; }, {memory});
  if (memory == nullptr || other == nullptr) return;
  Work work{{"", "", "", "INVALID_VALUE"}, world.pick_stream(), {memory, other}};
  CUstream stream = world.queue(work.stream).handle;
  const std::size_t size = world.between(2, World::kMinBytes);
  const CUdeviceptr start = memory->address;
  const CUdeviceptr late = start + memory->size() - size + 1;
  const auto narrow =
      describe<CUDA_MEMCPY2D>({{memory, 0, 0, 0, 0, 15}, {other, 0, 0, 0, 0, 16}, 16, 2}, false);
  switch (world.below(6)) {
    case 0:
      work.step.words = "from " + other->words() + " to a byte past the end";
      CALL(work, cuMemcpyAsync, late, other->address, size, stream);
      break;
    case 1:
      work.step.words = "from a byte past the end to " + other->words();
      CALL(work, cuMemcpyAsync, other->address, late, size, stream);
      break;
    case 2:
      work.step.words = "a byte past the end";
      CALL(work, cuMemsetD8Async, late, 1, size, stream);
      break;
    case 3:
      work.step.words = "a misaligned address";
      CALL(work, cuMemsetD32Async, start + 1 + size % 3, 1, 4, stream);
      break;
    case 4:
      work.step.words = "from " + other->words() + ", a pitch below the width";
      CALL(work, cuMemcpy2DAsync, &narrow, stream);
      break;
    default:
      work.step.words = "the middle of an allocation";
      CALL(work, cuMemFree, start + size - 1);
  }
  world.submit(work);
}

void query_pointer(World& world) {
  const Memory& memory = *world.pick(anywhere);
  const CUdeviceptr address = memory.address + world.below(memory.size());
  const auto ask = [&](CUpointer_attribute attribute, const char* name, std::uint64_t expected,
                       bool modelled) {
    const char* const model = memory.kind == Kind::kPageable ? "INVALID_VALUE"
                              : modelled                     ? "as expected"
                                                             : "ANY";
    trace({"cuPointerGetAttribute", memory.words() + " memory, " + name, "", model}, [&] {
      std::uint64_t value = 0;
      const CUresult code = CU(cuPointerGetAttribute)(&value, attribute, address);
      if (code != CUDA_SUCCESS) return name_of(code);
      return std::string(value == expected ? "as expected" : value == 0 ? "zero" : "another value");
    });
  };
  const bool simple = plain(memory) || pinned(memory);
#define ASK(attribute, ...) ask(CU_POINTER_ATTRIBUTE_##attribute, #attribute, __VA_ARGS__)
  ASK(MEMORY_TYPE, memory.on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE, true);
  ASK(DEVICE_ORDINAL, 0, true);
  ASK(IS_MANAGED, 0, true);
  // The drop-in differs on purpose: its kernels cannot use registered memory.
  if (memory.kind != Kind::kRegistered) ASK(DEVICE_POINTER, address, kernels_reach(memory));
  ASK(HOST_POINTER, address, memory.on_host());
  ASK(CONTEXT, address_of(world.context), simple);
  ASK(RANGE_START_ADDR, memory.address, simple);
  ASK(RANGE_SIZE, memory.size(), simple);
#undef ASK
  trace({"cuMemGetAddressRange", memory.words() + " memory", "", plain(memory) ? "exact" : "ANY"},
        [&] {
          CUdeviceptr base = 0;
          std::size_t size = 0;
          const CUresult code = CU(cuMemGetAddressRange)(&base, &size, address);
          if (code != CUDA_SUCCESS) return name_of(code);
          if (base == memory.address && size == memory.size()) return std::string("exact");
          return std::string(address - base < size ? "around the address" : "elsewhere");
        });
}

void leave_context(World& world) {
  CUcontext popped = nullptr;
  MUST(cuCtxPushCurrent, world.context);
  MUST(cuCtxSetCurrent, world.context);
  MUST(cuCtxPopCurrent, &popped);
  MUST(cuCtxPopCurrent, &popped);
  // Under a created context lies the primary one.
  trace({"cuCtxGetCurrent", "after the last pop", "", "another or none"}, [&] {
    CUcontext current = world.context;
    CU(cuCtxGetCurrent)(&current);
    return current == world.context ? "the same" : "another or none";
  });
  MUST(cuCtxPushCurrent, popped);
}

using Choice = void (*)(World&);

void graph(World& world) {
  static constexpr std::array<Choice, 7> kCapturable = {copy_flat, copy_box, fill,         launch,
                                                        launch,    delay,    host_function};
  world.capture([&] {
    for (std::size_t count = world.below(7); count > 0; --count) {
      kCapturable[world.below(kCapturable.size())](world);
    }
  });
}

constexpr std::pair<Choice, std::size_t> kWeights[] = {
    {copy_flat, 14},
    {copy_box, 12},
    {copy_batch, 4},
    {fill, 10},
    {launch, 12},
    {delay, 8},
    {host_function, 5},
    {misuse, 4},
    {query_pointer, 2},
    {leave_context, 1},
    {graph, 4},
    {[](World& world) { world.verify(*world.pick(anywhere)); }, 14},
    {[](World& world) { world.replace_memory(); }, 4},
    {[](World& world) { world.replace_stream(); }, 1},
    {[](World& world) { world.link(world.pick_stream(), world.pick_stream()); }, 3},
    {[](World& world) { world.wait_for_stream(world.pick_stream()); }, 2},
};

}  // namespace

void trace_sequence(unsigned seed) {
  std::vector<Choice> choices;
  for (const auto& [choice, weight] : kWeights) choices.insert(choices.end(), weight, choice);
  begin_unit(std::to_string(seed));
  World world(seed);
  for (int i = 0; i < kChoicesPerSeed; ++i) choices[world.below(choices.size())](world);
  world.finish();
}

}  // namespace ctxbroker::test
