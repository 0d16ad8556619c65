#pragma once

#include <string_view>
#include <unordered_map>

#include "broker/driver/driver.hpp"

namespace ctxbroker::broker {

/// A session's objects of one kind, by id. An id that is wrong throws kProtocol.
template <class T>
class ObjectTable {
 public:
  /// `kind` is a plural.
  explicit ObjectTable(std::string_view kind) : kind_(kind) {}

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
