// The objects of one random sequence, and a model of what each buffer holds.
//
// Choices depend on the seed and the model alone, never on what the driver answered, so every
// driver gets the same calls.
#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <random>
#include <vector>

#include "tests/clientlib/cuda/trace/order.hpp"
#include "tests/clientlib/cuda/trace/trace.hpp"

namespace ctxbroker::test {

enum class Kind { kPlain, kPitched, kPooled, kMapped, kPinned, kRegistered, kPageable };
inline constexpr std::size_t kKinds = 7;

struct Memory {
  Kind kind = Kind::kPlain;
  CUdeviceptr address = 0;
  std::vector<std::uint8_t> model;
  Order::Point last_use;
  std::string last_write = "nothing";
  std::string writes;  ///< The steps that wrote it since it was last verified.

  [[nodiscard]] std::size_t size() const { return model.size(); }
  [[nodiscard]] bool on_host() const { return kind >= Kind::kPinned; }
  [[nodiscard]] std::string words() const;
};

struct Queue {
  CUstream handle = nullptr;
  std::string words;
  bool alive = true;
};

/// A call that queues work.
struct Work {
  Step step;
  std::size_t stream = Order::kLegacy;
  std::vector<Memory*> written;
  std::vector<Memory*> read;
  std::function<CUresult()> call;
  std::function<void()> effect;  ///< On the model. A graph repeats it, so it holds no reference.
};

/// What a host function does to pinned memory.
struct HostEdit {
  std::uint8_t* bytes;
  std::size_t count;
  std::uint8_t salt;

  void apply() const;
};

class World {
 public:
  static constexpr std::size_t kPerThread = 1;
  static constexpr std::size_t kFirstCreated = 2;
  static constexpr std::size_t kMinBytes = 1024;

  explicit World(unsigned seed);
  /// Verifies and frees everything.
  void finish();

  std::size_t below(std::size_t end) { return random_() % end; }
  std::size_t between(std::size_t low, std::size_t high) { return low + below(high - low + 1); }
  bool one_in(std::size_t count) { return below(count) == 0; }

  /// A buffer that `fits`, other than those in `taken`. Allocates nothing, so may return null.
  Memory* pick(const std::function<bool(const Memory&)>& fits,
               const std::vector<Memory*>& taken = {});
  /// A stream from `first` on. During a capture, one of the captured streams.
  std::size_t pick_stream(std::size_t first = Order::kLegacy);
  [[nodiscard]] const Queue& queue(std::size_t stream) const { return queues_[stream]; }
  [[nodiscard]] bool capturing() const { return capture_.has_value(); }

  /// Orders the work after the last use of its buffers, makes the call and updates the model.
  void submit(const Work& work);
  /// Compares the buffer with its model. Mends any difference, so that it is reported only once.
  void verify(Memory& memory);
  void replace_memory();
  void replace_stream();

  /// Makes `later` wait for the work queued so far on `earlier`.
  void link(std::size_t earlier, std::size_t later);
  void wait_for_stream(std::size_t stream);
  void wait_for_event(std::size_t stream);
  void wait_for_context();

  /// Captures what `body` submits, over two streams, and launches the graph a few times.
  void capture(const std::function<void()>& body);

  CUcontext context = nullptr;
  CUfunction mix = nullptr;
  CUfunction linger = nullptr;
  std::deque<HostEdit> host_edits;

 private:
  struct Capture {
    std::size_t origin;
    std::size_t side;
    bool forked = false;
    std::map<const Memory*, std::size_t> last_stream;
    std::vector<Work> work;
  };

  void add_stream(bool blocking);
  void allocate(Kind kind);
  CUdeviceptr map_across_pages(std::size_t size);
  void release(Memory& memory);
  void order_before_stream(const Memory& memory, std::size_t stream);
  void order_before_host(const Memory& memory);
  void submit_captured(const Work& work);
  void launch_graph(CUgraphExec graph, const std::vector<Work>& captured);
  CUevent record(std::size_t stream);

  std::mt19937_64 random_;
  bool own_context_;
  CUmodule module_ = nullptr;
  CUmemoryPool pool_ = nullptr;
  std::array<CUevent, 3> events_{};
  std::vector<Queue> queues_;
  std::list<Memory> memories_;
  Order order_;
  std::optional<Capture> capture_;
};

}  // namespace ctxbroker::test
