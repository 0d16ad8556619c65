#include "ipc/folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <set>

#include "ipc/base/failure.hpp"
#include "ipc/nvidia/gpu_name.hpp"
#include "util/setting.hpp"

namespace ctxbroker::ipc {
namespace {

constexpr std::string_view kHostPrefix = "host-";

bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' ||
         c == '_';
}

std::string choose_folder() {
  if (const std::string_view chosen = util::setting("CTXBROKER_DIR"); !chosen.empty())
    return std::filesystem::absolute(chosen);
  // After `su`, the variable may still name the first user's folder.
  struct stat status {};
  const std::string runtime(util::setting("XDG_RUNTIME_DIR"));
  if (runtime.starts_with('/') && stat(runtime.c_str(), &status) == 0 &&
      status.st_uid == geteuid()) {
    return text(runtime, "/ctxbroker");
  }
  return text("/tmp/ctxbroker-", geteuid());
}

}  // namespace

std::string_view name_of(Backend backend) { return backend == Backend::kHost ? "host" : "cuda"; }

Backend parse_backend(std::string_view name) {
  if (name == "cuda") return Backend::kCuda;
  if (name == "host") return Backend::kHost;
  throw Failure(Code::kInvalidValue, "there is no backend '", printable(name),
                "'; use cuda or host");
}

BrokerId::BrokerId(Backend backend, std::string gpu, std::string name)
    : backend_(backend), gpu_(std::move(gpu)), name_(std::move(name)) {
  if (name_.empty() || name_.size() > 32 || !std::ranges::all_of(name_, is_name_character)) {
    throw Failure(Code::kInvalidValue, "'", printable(name_),
                  "' cannot name a broker; use up to 32 letters, digits, '-' and '_'");
  }
  if (backend == Backend::kHost) {
    const std::optional<std::size_t> index = parse_index(gpu_);
    if (!index || *index >= kHostGpus) {
      throw Failure(Code::kNoDevice, "the host driver has no GPU '", printable(gpu_),
                    "'; use 0 to ", kHostGpus - 1);
    }
    gpu_ = std::to_string(*index);
  } else if (!is_whole_uuid(gpu_)) {
    throw Failure(Code::kNoDevice, "'", printable(gpu_), "' is not the UUID of a GPU");
  }
}

std::string BrokerId::file(std::string_view extension) const {
  return text(backend_ == Backend::kHost ? kHostPrefix : "", gpu_, '.', name_, extension);
}

std::optional<FileId> FileId::of(int fd) {
  struct stat status {};
  if (fstat(fd, &status) != 0) return std::nullopt;
  return FileId{status.st_dev, status.st_ino};
}

std::optional<FileId> FileId::of(const std::string& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0) return std::nullopt;
  return FileId{status.st_dev, status.st_ino};
}

Folder::Folder() : path_(choose_folder()) { reopen(); }

bool Folder::is_gone() const { return FileId::of(path_) != FileId::of(fd_.get()); }

void Folder::reopen() {
  const std::string cure = "; set CTXBROKER_DIR to a folder of your own";
  if (mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST) {
    const int error = errno;
    throw Failure(Code::kSystem, Failure::system("create " + printable(path_), error).what(), cure);
  }
  Fd fd(::open(path_.c_str(), O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!fd && errno == EMFILE) throw Failure::system("open the socket folder");
  struct stat status {};
  if (!fd || fstat(fd.get(), &status) != 0) {
    throw Failure(Code::kSystem, printable(path_), " is not a folder, or is a link", cure);
  }
  if (status.st_uid != geteuid()) {
    throw Failure(Code::kSystem, printable(path_), " belongs to user ", status.st_uid, cure);
  }
  if ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw Failure(Code::kSystem, "other users can write to ", printable(path_),
                  "; run chmod 700 on it");
  }
  fd_ = std::move(fd);
}

std::string Folder::short_path(const std::string& file) const {
  return text("/proc/self/fd/", fd_.get(), '/', file);
}

Fd Folder::open(const std::string& file) const {
  Fd fd(
      openat(fd_.get(), file.c_str(), O_RDWR | O_CREAT | O_APPEND | O_NOFOLLOW | O_CLOEXEC, 0600));
  if (!fd) {
    const int error = errno;
    throw Failure::system(text("open ", printable(path_), '/', file), error);
  }
  return fd;
}

void Folder::remove(const std::string& file) const { unlinkat(fd_.get(), file.c_str(), 0); }

void Folder::rename(const std::string& from, const std::string& to) const {
  renameat(fd_.get(), from.c_str(), fd_.get(), to.c_str());
}

std::vector<BrokerId> Folder::brokers() const {
  std::set<std::filesystem::path> sockets;
  for (const auto& entry : std::filesystem::directory_iterator(short_path(""))) {
    if (entry.path().extension() == ".sock") sockets.insert(entry.path().stem());
  }
  std::vector<BrokerId> ids;
  for (const std::filesystem::path& socket : sockets) {
    const std::string gpu = socket.stem();
    const bool host = gpu.starts_with(kHostPrefix);
    try {
      ids.emplace_back(host ? Backend::kHost : Backend::kCuda,
                       gpu.substr(host ? kHostPrefix.size() : 0),
                       socket.extension().string().erase(0, 1));
    } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): another program's socket.
    }
  }
  return ids;
}

std::optional<FileLock> FileLock::try_take(const Folder& folder, const std::string& file) {
  for (const std::string path = folder.short_path(file);;) {
    Fd fd = folder.open(file);
    if (flock(fd.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) return std::nullopt;
      throw Failure::system("lock a file in the socket folder");
    }
    // Its last holder may have removed this very file.
    if (FileLock lock(std::move(fd), path); lock.holds()) return lock;
  }
}

FileLock::~FileLock() {
  if (!fd_) return;
  if (holds()) unlink(path_.c_str());
  flock(fd_.get(), LOCK_UN);  // Closing is not enough if a forked child holds the descriptor.
}

bool FileLock::holds() const { return FileId::of(path_) == FileId::of(fd_.get()); }

void FileLock::sign() const {
  const std::string line = text(getpid(), '\n');
  if (ftruncate(fd_.get(), 0) != 0 || write(fd_.get(), line.data(), line.size()) < 0) {
    throw Failure::system("write to the socket folder");
  }
}

}  // namespace ctxbroker::ipc
