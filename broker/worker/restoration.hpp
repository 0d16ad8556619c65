#pragma once

#include <map>

#include "broker/session/session.hpp"
#include "broker/worker/client_handshake.hpp"

namespace ctxbroker::broker {

/// What a session is told that had work in flight when `cause` ended the context.
[[nodiscard]] Failure lost_work(const Failure& cause);

/// Takes the last worker's sessions over, by replaying the journal on one thread, in the order of
/// its entries. No work is issued meanwhile.
class Restoration {
 public:
  /// Makes a session that has not started.
  using Adopt = std::function<Session&(std::uint64_t number, AdmittedClient admitted)>;

  /// `sockets` has those of the sessions that the supervisor knows, by number. `cause` is why the
  /// last worker ended.
  Restoration(WorkerState& worker, const std::map<std::uint64_t, const ipc::Socket*>& sockets,
              Failure cause, Adopt adopt);

  /// Returns what each session that cannot go on is to be told. Those that it has adopted must be
  /// started all the same. After a device fault, it ends the process.
  [[nodiscard]] std::map<std::uint64_t, Failure> run();

 private:
  struct OldSession {
    const ipc::Socket* socket;
    std::shared_ptr<SessionJournal> journal;
    AdmittedClient admitted;  // Until it is adopted.
    ClientInfo* info = nullptr;
    std::vector<std::uint64_t> completed;  // By slot, as the last worker has published it.
    std::string obstacle;
    bool hit = false;            // Whether the last worker's end has cost it work.
    FailureRef loss;             // Stalls the marks of work that it has lost.
    Session* session = nullptr;  // Null if it does not go on.
  };

  [[nodiscard]] OldSession* owner_of(const Entry& entry);
  /// Whether the last worker has published the end of the entry's work.
  [[nodiscard]] static bool is_published(const OldSession& old, const Entry& entry);

  void read_sessions();
  void find_hit_sessions();
  void note_lost_work();
  void adopt_sessions();
  void replay(const EntryRef& entry);
  /// For an EventRecord that is not queued again. `owner` is null unless it goes on.
  void restore_mark(const EntryRef& entry, const OldSession* owner);
  void restore_shared_event(const EntryRef& entry);
  /// Handles the current exception.
  void give_up(std::uint64_t number, OldSession& old);
  [[nodiscard]] Failure not_restorable(std::string_view reason) const;

  WorkerState& worker_;
  const Failure cause_;
  const Adopt adopt_;
  Transaction transaction_;
  std::vector<EntryRef> entries_;
  std::map<std::uint64_t, OldSession> sessions_;
  std::set<std::uint64_t> popped_;  // The entries of pushes.
  RestoredObjects restored_;
  std::map<std::uint64_t, Failure> lost_;
};

}  // namespace ctxbroker::broker
