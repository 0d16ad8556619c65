#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <set>
#include <string>

#include "broker/communicator.hpp"
#include "broker/driver.hpp"
#include "broker/janitor.hpp"
#include "broker/links/network.hpp"
#include "broker/memory/block.hpp"
#include "broker/memory/packed_addresses.hpp"
#include "broker/memory/pending_frees.hpp"
#include "broker/options.hpp"
#include "broker/refusals.hpp"
#include "broker/registry.hpp"
#include "broker/tensor_queue.hpp"

namespace ctxbroker::broker {

/// What all the sessions of a broker have in common. Thread-safe.
struct Shared {
  Shared(Driver& gpu, links::NetworkOptions links)
      : driver(gpu), janitor(gpu), network(gpu, std::move(links)) {}

  Driver& driver;
  Janitor janitor;
  links::Network network;
  std::shared_ptr<Account> account = std::make_shared<Account>();
  Registry<std::pair<std::string, std::uint64_t>, Account> limits;  ///< By key and size.
  PackedAddresses packed_addresses;
  PendingFrees pending_frees;
  Refusals refusals;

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
  std::atomic<int> busy_sessions = 0;  ///< See Pace.
  Replay replay = Replay::kAuto;
  std::atomic<std::uint64_t> replayed_launches = 0;
};

}  // namespace ctxbroker::broker
