#include "broker/collectives/remote/fabric/nccl_fabric.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <set>
#include <thread>

#include "broker/collectives/remote/fabric/nccl_library.hpp"
#include "broker/driver/cuda/streams.hpp"
#include "ipc/wake.hpp"
#include "util/setting.hpp"

namespace ctxbroker::broker::remote {
namespace {

using namespace std::chrono_literals;

/// It does not block, so that no call can wait for a dead broker and keep the abort out.
class NcclFabric : public Fabric {
 public:
  explicit NcclFabric(const NcclLibrary& nccl) : nccl_(nccl) {}
  NcclFabric(const NcclFabric&) = delete;
  ~NcclFabric() override { NcclFabric::abort(); }

  void connect(ByteExchange& exchange) {
    ncclUniqueId id{};
    if (exchange.self() == 0) {
      expect(nccl_.ncclGetUniqueId(&id));
      exchange.send_to_all(ipc::bytes_of(id));
    } else {
      id = exchange.receive<ncclUniqueId>(0);
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    expect(nccl_.ncclCommInitRankConfig(&comm_, static_cast<int>(exchange.size()), id,
                                        static_cast<int>(exchange.self()), &config));
    settle(exchange);
  }

  void issue(std::span<const ipc::Operation> group, DriverStream& stream,
             const std::shared_ptr<ByteExchange>& exchange) override {
    {
      const std::lock_guard lock(mutex_);
      check_not_aborted();
      expect(nccl_.ncclGroupStart());
      ncclResult_t result = ncclSuccess;
      for (const ipc::Operation& call : group) {
        if (!is_error(result)) result = add(call, cuda::Streams::native_handle(stream));
      }
      const ncclResult_t ended = nccl_.ncclGroupEnd();
      expect(result);
      expect(ended);
    }
    settle(*exchange);  // Until then, the kernels may not be on the stream.
  }

  // NCCL connects a pair at its first transfer in each direction, and waits meanwhile until the
  // peer connects the same. So such a transfer goes alone, as it does on the peer.
  void issue_transfers(std::span<const ipc::Operation> group, DriverStream& stream,
                       const std::shared_ptr<ByteExchange>& exchange) override {
    const std::size_t known = connected_.size();
    for (const ipc::Operation& call : group) connected_.emplace(call.peer, call.kind);
    if (connected_.size() == known) return issue(group, stream, exchange);
    for (const ipc::Operation& call : group) issue({&call, 1}, stream, exchange);
  }

  // A call that holds the mutex may take long, and finds an error itself.
  void check() override {
    check_not_aborted();
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) std::ignore = state_locked();
  }

  void abort() noexcept override {
    aborted_ = true;
    const std::lock_guard lock(mutex_);
    if (comm_ != nullptr) nccl_.ncclCommAbort(std::exchange(comm_, nullptr));
  }

 private:
  static bool is_error(ncclResult_t result) {
    return result != ncclSuccess && result != ncclInProgress;
  }

  void expect(ncclResult_t result) const {
    if (!is_error(result)) return;
    throw Failure(Code::kPeerFailed,
                  "NCCL failed between brokers: ", nccl_.ncclGetErrorString(result), " (",
                  ipc::printable(nccl_.ncclGetLastError(nullptr)), ')');
  }

  void check_not_aborted() const {
    if (aborted_) throw Failure(Code::kPeerFailed, "one of its brokers was lost");
  }

  [[nodiscard]] ncclResult_t state_locked() {
    check_not_aborted();
    ncclResult_t state = ncclSuccess;
    expect(nccl_.ncclCommGetAsyncError(comm_, &state));
    expect(state);
    return state;
  }

  void settle(ByteExchange& exchange) {
    for (const ipc::Clock::time_point start = ipc::Clock::now();;) {
      exchange.check();
      if (const std::lock_guard lock(mutex_); state_locked() == ncclSuccess) return;
      // NCCL makes each call on a new thread, which is usually done within this time.
      if (const ipc::Clock::duration waited = ipc::Clock::now() - start; waited < 200us) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::min<ipc::Clock::duration>(waited / 16, 1ms));
      }
    }
  }

  [[nodiscard]] ncclResult_t add(const ipc::Operation& call, cudaStream_t stream) const {
    const auto* const input = reinterpret_cast<const void*>(call.input);
    auto* const output = reinterpret_cast<void*>(call.output);
    const auto type = static_cast<ncclDataType_t>(call.element);
    const auto op = static_cast<ncclRedOp_t>(call.fold);
    const auto peer = static_cast<int>(call.peer);
    switch (call.kind) {
      case ipc::OperationKind::kAllReduce:
        return nccl_.ncclAllReduce(input, output, call.count, type, op, comm_, stream);
      case ipc::OperationKind::kReduce:
        return nccl_.ncclReduce(input, output, call.count, type, op, peer, comm_, stream);
      case ipc::OperationKind::kBroadcast:
        return nccl_.ncclBroadcast(input, output, call.count, type, peer, comm_, stream);
      case ipc::OperationKind::kSend:
        return nccl_.ncclSend(input, call.count, type, peer, comm_, stream);
      case ipc::OperationKind::kReceive:
        return nccl_.ncclRecv(output, call.count, type, peer, comm_, stream);
      default:
        return ncclInvalidUsage;
    }
  }

  const NcclLibrary& nccl_;
  std::atomic<bool> aborted_ = false;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  std::set<std::pair<std::uint32_t, ipc::OperationKind>> connected_;  // For the issuing thread.
};

/// What NCCL would take for this machine.
std::string host_id() {
  if (const auto given = util::setting_even_if_empty("NCCL_HOSTID")) return std::string(*given);
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return name.data() + boot;
}

}  // namespace

void prepare_environment_for_nccl(const std::string& broker_name) {
  // These came from a client, and are about its communicators.
  unsetenv("NCCL_COMM_BLOCKING");
  unsetenv("NCCL_COMM_ID");
  // NCCL refuses two ranks on one GPU of one host, so each name counts as a host of its own.
  if (broker_name != "default") setenv("NCCL_HOSTID", (broker_name + '@' + host_id()).c_str(), 1);
}

std::unique_ptr<Fabric> open_nccl_fabric(ByteExchange& exchange, const std::string& libraries) {
  auto fabric = std::make_unique<NcclFabric>(load_nccl(libraries));
  fabric->connect(exchange);
  return fabric;
}

}  // namespace ctxbroker::broker::remote
