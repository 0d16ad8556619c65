#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <set>
#include <string>

#include "broker/base/weak_registry.hpp"
#include "broker/collectives/communicator.hpp"
#include "broker/collectives/remote/network.hpp"
#include "broker/context/context_growth.hpp"
#include "broker/context/deferred_release.hpp"
#include "broker/driver/driver.hpp"
#include "broker/image/code_cache.hpp"
#include "broker/memory/block.hpp"
#include "broker/memory/reclaimable_memory.hpp"
#include "broker/memory/reserved_ranges.hpp"
#include "broker/memory/tensor_queue.hpp"
#include "broker/session/unsupported_call_counts.hpp"
#include "broker/session/wait_policy.hpp"
#include "broker/streams/client_event.hpp"
#include "broker/streams/replay.hpp"

namespace ctxbroker::broker {

/// What all the sessions of a worker have in common. Thread-safe.
struct WorkerState {
  WorkerState(Driver& gpu, remote::NetworkOptions links, const TimeSource& clock = kSteadyTime)
      : driver(gpu), time(clock), network(gpu, coordinator, std::move(links)) {}

  Driver& driver;
  const TimeSource& time;
  DrainCoordinator coordinator;
  ContextGrowth growth{driver, coordinator};
  DeferredRelease deferred_release{driver, coordinator};
  CodeCache code{driver, coordinator, deferred_release, {}};
  remote::Network network;
  std::shared_ptr<Account> account = std::make_shared<Account>();
  WeakRegistry<std::pair<std::string, std::uint64_t>, Account> memory_limits;  ///< By key and size.
  ReservedRanges reserved_ranges;
  ReclaimableMemory reclaimable_memory;
  UnsupportedCallCounts refusals;

  WeakRegistry<ipc::Token, const Block> blocks;
  WeakRegistry<ipc::CudaHandle, const Block> cuda_blocks;
  WeakRegistry<ipc::Token, const Pages> pages;
  WeakRegistry<ipc::Token, ClientEvent> events;
  WeakRegistry<std::string, TensorQueue> queues;
  WeakRegistry<ipc::Token, Communicator> communicators;
  /// The latest ids that have made a communicator. Guarded by the registry above.
  std::set<ipc::Token> spent_ids;
  std::deque<ipc::Token> spent_order;

  std::atomic<std::size_t> sessions = 0;
  SessionCounts session_counts;
  /// When a dead client last had work that waited only for its turn on the GPU.
  std::atomic<Time> orphan_last_throttled{};
  ReplayMode replay = ReplayMode::kAuto;
  std::atomic<std::uint64_t> replayed_launches = 0;
};

}  // namespace ctxbroker::broker
