#include "broker/memory/page_store.hpp"

namespace ctxbroker::broker {

PagesRef PageStore::create(Account& account, std::uint64_t size) {
  auto pages = std::make_shared<Pages>(
      Pages{account.charge(size), driver_.create_memory(size), size, ipc::random_token()});
  pages->kept = descriptors_.keep(pages->token, pages->memory->export_descriptor());
  return pages;
}

PagesRef PageStore::restore(Account& account, const ipc::Token& token, std::uint64_t size) {
  return known_.find_or_add(token, [&] {
    DescriptorStore::Claim claim = descriptors_.claim(token);
    if (!claim.descriptor) throw Failure(Code::kNotFound, "some of its memory was not kept");
    return std::make_shared<Pages>(Pages{account.charge(size),
                                         driver_.import_memory(claim.descriptor, size), size, token,
                                         std::move(claim.kept)});
  });
}

}  // namespace ctxbroker::broker
