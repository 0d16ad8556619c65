#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <set>
#include <string>

#include "broker/base/registry.hpp"
#include "broker/collectives/communicator.hpp"
#include "broker/collectives/remote/network.hpp"
#include "broker/driver/deferred_release.hpp"
#include "broker/driver/driver.hpp"
#include "broker/memory/block.hpp"
#include "broker/memory/packed_addresses.hpp"
#include "broker/memory/pending_frees.hpp"
#include "broker/memory/tensor_queue.hpp"
#include "broker/session/refusal_counts.hpp"
#include "broker/streams/event.hpp"
#include "broker/streams/replay.hpp"

namespace ctxbroker::broker {

/// What all the sessions of a worker have in common. Thread-safe.
struct WorkerState {
  WorkerState(Driver& gpu, remote::NetworkOptions links, const TimeSource& clock = kSteadyTime)
      : driver(gpu), time(clock), deferred_release(gpu), network(gpu, std::move(links)) {}

  Driver& driver;
  const TimeSource& time;
  DeferredRelease deferred_release;
  remote::Network network;
  std::shared_ptr<Account> account = std::make_shared<Account>();
  Registry<std::pair<std::string, std::uint64_t>, Account> limits;  ///< By key and size.
  PackedAddresses packed_addresses;
  PendingFrees pending_frees;
  RefusalCounts refusals;

  Registry<ipc::Token, const Block> blocks;
  Registry<ipc::CudaHandle, const Block> cuda_blocks;
  Registry<ipc::Token, const Pages> pages;
  Registry<ipc::Token, Event> events;
  Registry<std::string, TensorQueue> queues;
  Registry<ipc::Token, Communicator> communicators;
  /// The latest ids that have made a communicator. Guarded by the registry above.
  std::set<ipc::Token> spent_ids;
  std::deque<ipc::Token> spent_order;

  std::atomic<std::size_t> sessions = 0;
  std::atomic<int> busy_sessions = 0;  ///< See WaitPolicy.
  ReplayMode replay = ReplayMode::kAuto;
  std::atomic<std::uint64_t> replayed_launches = 0;
};

}  // namespace ctxbroker::broker
