#include "broker/session/kept_image.hpp"

namespace ctxbroker::broker {

// The body has the unpacked or compiled images in a row. The outcome has the key and the options.

EntryRef keep_image(WorkerState& worker, const ipc::ImageKey& key, const PreparedImage& image) {
  return worker.kept_images.find_or_add(key, [&] {
    std::vector<Bytes> parts;
    for (const Bytes with_nul : image.source.images)
      parts.push_back(with_nul.first(with_nul.size() - 1));
    std::vector<std::byte> outcome;
    ipc::append(outcome, ipc::bytes_of(key));
    ipc::append(outcome, std::as_bytes(std::span(image.source.options)));
    return worker.journal.add({Entry::Role::kImage}, parts, outcome);
  });
}

void note_kept_image(WorkerState& worker, const EntryRef& entry) {
  worker.kept_images.find_or_add(entry->outcome_as<ipc::ImageKey>(), [&] { return entry; });
}

CodeCache::Use restore_image(WorkerState& worker, const ipc::ImageKey& key, JitLog& log) {
  if (CodeCache::Use known = worker.code.find(key)) return known;
  const EntryRef entry = worker.kept_images.find(key);
  if (!entry) throw Failure(Code::kNotFound, "some of its code was not kept");
  Bytes options = entry->outcome().subspan(sizeof key);
  return worker.code.add_as(key, entry->body(), ipc::take_many<ipc::JitOption>(options), log);
}

}  // namespace ctxbroker::broker
