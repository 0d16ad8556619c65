// A service carries out one family of a session's commands, on the session's thread.
//
// It has a `serve(command)` for each, with a second parameter, the Bytes of the tail, for commands
// that have one. That returns the command's Reply, or a WithTail of it.
#pragma once

#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "broker/mailbox.hpp"
#include "broker/scheduler.hpp"
#include "broker/shared.hpp"
#include "broker/tenant.hpp"
#include "ipc/socket.hpp"

namespace ctxbroker::broker {

struct SessionContext {
  Shared& shared;
  Scheduler& scheduler;
  std::shared_ptr<Mailbox> mailbox;
  const ipc::Socket& socket;
  Tenant& tenant;
};

template <class Reply>
struct WithTail {
  Reply head;
  std::vector<std::byte> tail;
};

/// A session's objects of one kind. An id that is wrong throws kProtocol.
template <class T>
class Objects {
 public:
  /// `kind` is a plural.
  explicit Objects(std::string_view kind) : kind_(kind) {}

  /// Throws unless add() would succeed.
  void check_new(ipc::Id id) const {
    if (objects_.contains(id)) throw Failure(Code::kProtocol, "two ", kind_, " have id ", id);
    if (objects_.size() >= ipc::kMaxObjects) {
      throw Failure(Code::kLimit, "a session may have ", ipc::kMaxObjects, ' ', kind_);
    }
  }

  T& add(ipc::Id id, T object) {
    check_new(id);
    return objects_.emplace(id, std::move(object)).first->second;
  }

  [[nodiscard]] T* find(ipc::Id id) {
    const auto found = objects_.find(id);
    return found == objects_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] T& at(ipc::Id id) {
    if (T* const object = find(id)) return *object;
    throw Failure(Code::kProtocol, "none of this session's ", kind_, " has id ", id);
  }

  T remove(ipc::Id id) {
    T object = std::move(at(id));
    objects_.erase(id);
    return object;
  }

  [[nodiscard]] auto begin() { return objects_.begin(); }
  [[nodiscard]] auto end() { return objects_.end(); }
  void clear() { objects_.clear(); }

 private:
  std::string_view kind_;
  std::unordered_map<ipc::Id, T> objects_;
};

}  // namespace ctxbroker::broker
