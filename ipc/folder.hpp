// Where clients find brokers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ipc/base/fd.hpp"

namespace ctxbroker::ipc {

enum class Backend : std::uint32_t { kCuda, kHost };

[[nodiscard]] std::string_view name_of(Backend backend);
/// Throws kInvalidValue.
[[nodiscard]] Backend parse_backend(std::string_view name);

/// Says which broker is meant.
class BrokerId {
 public:
  static constexpr int kHostGpus = 16;

  /// `gpu` is a whole UUID, or for the host driver an index. Throws if it or `name` is invalid.
  BrokerId(Backend backend, std::string gpu, std::string name);

  [[nodiscard]] Backend backend() const { return backend_; }
  [[nodiscard]] const std::string& gpu() const { return gpu_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  /// Whether it is one job's own, so that nobody will look for its files later.
  [[nodiscard]] bool is_private() const { return name_.starts_with("private-"); }

  /// The name of one of this broker's files, such as "host-0.default.sock" for ".sock".
  [[nodiscard]] std::string file(std::string_view extension) const;

 private:
  Backend backend_;
  std::string gpu_;
  std::string name_;
};

/// Tells one file from another that has taken its name. It is unique while the file is open.
struct FileId {
  std::uint64_t device, inode;

  /// Both return nothing if there is no such file. A link is not followed.
  [[nodiscard]] static std::optional<FileId> of(int fd);
  [[nodiscard]] static std::optional<FileId> of(const std::string& path);

  bool operator==(const FileId&) const = default;
};

/// The folder of sockets, locks and logs, checked to be this user's alone.
class Folder {
 public:
  /// $CTXBROKER_DIR, else $XDG_RUNTIME_DIR/ctxbroker, else /tmp/ctxbroker-UID. Creates it.
  Folder();

  [[nodiscard]] const std::string& path() const { return path_; }

  /// Whether path() no longer leads to the folder that was checked.
  [[nodiscard]] bool is_gone() const;
  /// Creates, checks and takes whatever folder is at path() now. Changes nothing if it throws.
  void reopen();

  /// A path that fits a socket address however deep the folder is, and that leads to the folder
  /// that was checked even if it has been renamed.
  [[nodiscard]] std::string short_path(const std::string& file) const;

  /// Opens or creates a file for appending.
  [[nodiscard]] Fd open(const std::string& file) const;
  void remove(const std::string& file) const;
  void rename(const std::string& from, const std::string& to) const;

  /// The brokers that have a socket here, live or not, in the order of their files' names.
  [[nodiscard]] std::vector<BrokerId> brokers() const;

 private:
  std::string path_;
  Fd fd_;
};

/// An exclusive lock on a file, which ends when its holder dies. A holder that lives to release it
/// removes the file, unless another has taken its name. It must end before its folder is destroyed
/// or reopened.
class FileLock {
 public:
  /// Returns nothing if another process holds the lock.
  [[nodiscard]] static std::optional<FileLock> try_take(const Folder& folder,
                                                        const std::string& file);
  FileLock(FileLock&&) noexcept = default;
  ~FileLock();

  /// False once the file has been removed or replaced, as another process can then take the lock.
  [[nodiscard]] bool holds() const;

  /// Replaces the file's contents with this process's pid.
  void sign() const;

 private:
  FileLock(Fd fd, std::string path) : fd_(std::move(fd)), path_(std::move(path)) {}

  Fd fd_;
  std::string path_;
};

}  // namespace ctxbroker::ipc
