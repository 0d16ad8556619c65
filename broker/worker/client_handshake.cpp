#include "broker/worker/client_handshake.hpp"

namespace ctxbroker::broker {
namespace {

// The keys of a session's descriptors. All others are random.
ipc::Token control_key(std::uint64_t session) { return {session, 1}; }
ipc::Token process_key(std::uint64_t session) { return {session, 2}; }

void follow(WorkerState& worker, AdmittedClient& client, const ipc::Socket& socket) {
  client.followed = worker.reclaimable_memory.follow(client.info->terms.account(), socket.fd(),
                                                     client.process.get());
}

}  // namespace

AdmittedClient admit(WorkerState& worker, std::uint64_t number, const ipc::Socket& socket) {
  if (socket.fd() < 0) throw Failure::system("take a client's socket", EMFILE);
  ipc::Message message = socket.receive().value_or(ipc::Message());
  Bytes bytes = message.bytes;
  const auto hello = ipc::take<ipc::Hello>(bytes);
  const pid_t visible_pid = socket.peer().pid;

  AdmittedClient client{
      .control_memory = ipc::create_shared_memory("ctxbroker-session", sizeof(ipc::Control)),
      .process = std::move(message.fd)};
  client.info = std::make_unique<ClientInfo>(
      worker, number, visible_pid != 0 ? visible_pid : hello.opening.greeting.pid, hello,
      std::make_shared<ControlWriter>(client.control_memory));
  SessionJournal& journal = *client.info->journal;
  client.kept = {worker.descriptors.keep(control_key(number), client.control_memory),
                 worker.descriptors.keep(process_key(number), client.process)};
  if (!client.kept[0]) client.kept[0] = journal.note_obstacle(kNoDescriptorsLeft);
  journal.commit();
  follow(worker, client, socket);
  return client;
}

AdmittedClient admit_again(WorkerState& worker, std::shared_ptr<SessionJournal> journal,
                           const ipc::Socket& socket) {
  DescriptorStore::Claim control = worker.descriptors.claim(control_key(journal->session()));
  if (!control.descriptor) throw Failure(Code::kLimit, kNoDescriptorsLeft);
  DescriptorStore::Claim process = worker.descriptors.claim(process_key(journal->session()));
  AdmittedClient client{
      std::move(control.descriptor), std::move(process.descriptor), {control.kept, process.kept}};
  client.info = std::make_unique<ClientInfo>(
      worker, std::move(journal), std::make_shared<ControlWriter>(client.control_memory));
  follow(worker, client, socket);
  return client;
}

void send_welcome(const ipc::Socket& socket, pid_t supervisor, const ipc::Device& device,
                  const ipc::Fd& control_memory) {
  const ipc::Welcome welcome{.greeting = ipc::own_greeting(supervisor), .device = device};
  socket.send(ipc::bytes_of(welcome), control_memory);
}

void send_refusal(const ipc::Socket& socket, pid_t supervisor, const Failure& reason) {
  ipc::Welcome welcome{.greeting = ipc::own_greeting(supervisor), .code = reason.code()};
  welcome.refusal.set(reason.what());
  socket.send(ipc::bytes_of(welcome));
}

}  // namespace ctxbroker::broker
