#include "clientlib/core/ipc_handles.hpp"

namespace ctxbroker::core {
namespace {

struct Layout {
  std::array<char, 8> magic;
  ipc::Token token;
};

std::array<char, 8> magic_for(HandleKind kind) {
  return {'c', 't', 'x', 'b', 'r', '1', '-', static_cast<char>(kind)};
}

}  // namespace

Handle make_handle(HandleKind kind, const ipc::Token& token) {
  Handle handle{};
  std::ranges::copy(ipc::bytes_of(Layout{magic_for(kind), token}), handle.begin());
  return handle;
}

std::optional<ipc::Token> token_in(const Handle& handle, HandleKind kind) {
  Bytes bytes = handle;
  const auto layout = ipc::take<Layout>(bytes);
  return layout.magic == magic_for(kind) ? std::optional(layout.token) : std::nullopt;
}

Handle export_memory(Session& session, Address address) {
  return make_handle(HandleKind::kMemory, session.channel.call(ipc::Export{address}));
}

}  // namespace ctxbroker::core
