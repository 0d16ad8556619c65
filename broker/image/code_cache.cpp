#include "broker/image/code_cache.hpp"

namespace ctxbroker::broker {

CodeCache::Use CodeCache::find(const ipc::ImageKey& key) {
  const std::lock_guard lock(mutex_);
  const auto found = slots_.find(key);
  return found == slots_.end() ? nullptr : use_locked(key, found->second);
}

CodeCache::Use CodeCache::add(Bytes blob, std::vector<ipc::JitOption> options, JitLog& log) {
  const ipc::ImageKey key = ipc::key_of_image({&blob, 1}, options);
  return add_as(key, blob, std::move(options), log);
}

CodeCache::Use CodeCache::add_as(const ipc::ImageKey& key, Bytes blob,
                                 std::vector<ipc::JitOption> options, JitLog& log) {
  Entry entry{std::make_shared<PreparedImage>(prepare_image(driver_, blob, std::move(options)))};
  if (entry.image->shareable()) entry.shared = load(entry.image, log, {});
  const std::lock_guard lock(mutex_);
  // Of two sessions that sent it at once, the later one uses the earlier one's.
  return use_locked(key, slots_.try_emplace(key, Slot{entry, 0, unused_.end()}).first->second);
}

std::shared_ptr<LoadedImage> CodeCache::copy_for_session(const Use& entry, JitLog& log,
                                                         VariableStorage storage) {
  std::shared_ptr<LoadedImage> copy =
      entry->shared ? entry->shared : load(entry->image, log, std::move(storage));
  if (entry->image->facts) log = entry->image->log;
  LoadedImage* const view = copy.get();
  return {std::make_shared<std::pair<Use, Lease>>(entry, std::move(copy)), view};
}

std::shared_ptr<LoadedImage> CodeCache::load(std::shared_ptr<const PreparedImage> image,
                                             JitLog& log, VariableStorage storage) {
  auto loaded =
      std::make_shared<LoadedImage>(driver_, coordinator_, image, log, std::move(storage));
  LoadedImage* const view = loaded.get();
  return {deferred_release_.adopt(std::move(loaded), std::move(image)), view};
}

CodeCache::Use CodeCache::use_locked(const ipc::ImageKey& key, Slot& slot) {
  if (slot.users++ == 0 && slot.place != unused_.end()) {
    unused_.erase(slot.place);
    unused_bytes_ -= slot.entry.image->bytes();
  }
  return {make_lease([this, key] { end_use(key); }), &slot.entry};
}

void CodeCache::end_use(const ipc::ImageKey& key) {
  std::vector<Entry> evicted;  // Destroyed after the lock has ended.
  const std::lock_guard lock(mutex_);
  Slot& slot = slots_.at(key);
  if (--slot.users > 0) return;
  slot.place = unused_.insert(unused_.end(), key);
  unused_bytes_ += slot.entry.image->bytes();
  for (; unused_bytes_ > bounds_.bytes || unused_.size() > bounds_.images; unused_.pop_front()) {
    evicted.push_back(std::move(slots_.extract(unused_.front()).mapped().entry));
    unused_bytes_ -= evicted.back().image->bytes();
  }
}

}  // namespace ctxbroker::broker
