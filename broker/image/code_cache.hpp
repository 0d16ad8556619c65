#pragma once

#include <list>
#include <mutex>

#include "broker/context/deferred_release.hpp"
#include "broker/image/loaded_image.hpp"

namespace ctxbroker::broker {

/// The images that sessions have sent, by their key. Sessions share one copy of an image on the
/// GPU if it has no variables, and else each gets its own. Thread-safe.
class CodeCache {
 public:
  /// Of the images that no session uses. The one that was used longest ago goes first.
  struct Bounds {
    std::size_t bytes = std::size_t{512} << 20;
    std::size_t images = 4096;
  };

  struct Entry {
    std::shared_ptr<const PreparedImage> image;
    std::shared_ptr<LoadedImage> shared;  ///< Null if the image has variables.
  };
  /// Keeps an entry in the cache. It must not outlive the cache.
  using Use = std::shared_ptr<const Entry>;

  CodeCache(Driver& driver, DrainCoordinator& coordinator, DeferredRelease& deferred_release,
            Bounds bounds)
      : driver_(driver),
        coordinator_(coordinator),
        deferred_release_(deferred_release),
        bounds_(bounds) {}

  /// Null if the cache lacks it.
  [[nodiscard]] Use find(const ipc::ImageKey& key);
  /// As prepare_image(). The key is made from the arguments, so it is always the right one.
  [[nodiscard]] Use add(Bytes blob, std::vector<ipc::JitOption> options, JitLog& log);
  /// Likewise, if the key is known: of these arguments, or of what an earlier worker made them
  /// from.
  [[nodiscard]] Use add_as(const ipc::ImageKey& key, Bytes blob,
                           std::vector<ipc::JitOption> options, JitLog& log);

  /// The shared copy, or a new one. The result keeps the entry in the cache, and `storage` until
  /// the copy has been unloaded.
  [[nodiscard]] std::shared_ptr<LoadedImage> copy_for_session(const Use& entry, JitLog& log,
                                                              VariableStorage storage = {});

 private:
  struct Slot {
    Entry entry;
    std::size_t users = 0;
    std::list<ipc::ImageKey>::iterator place;  // In unused_, while it has no users.
  };

  [[nodiscard]] std::shared_ptr<LoadedImage> load(std::shared_ptr<const PreparedImage> image,
                                                  JitLog& log, VariableStorage storage);
  [[nodiscard]] Use use_locked(const ipc::ImageKey& key, Slot& slot);
  void end_use(const ipc::ImageKey& key);

  Driver& driver_;
  DrainCoordinator& coordinator_;
  DeferredRelease& deferred_release_;
  const Bounds bounds_;
  std::mutex mutex_;
  std::map<ipc::ImageKey, Slot> slots_;
  std::list<ipc::ImageKey> unused_;
  std::size_t unused_bytes_ = 0;
};

}  // namespace ctxbroker::broker
