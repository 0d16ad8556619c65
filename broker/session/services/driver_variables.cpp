#include "broker/session/services/driver_variables.hpp"

#include <thread>

namespace ctxbroker::broker {

struct DriverVariables::Variable {
  ipc::Placement real;
  bool writable;
  BlockRef copy;
  Lease obstacle;  // If the copy would not outlive the worker.
  EntryRef entry;  // Of the copy. Its state is 1 once the copy has a value.
};

Lease DriverVariables::add(Address known, const ipc::Placement& real, bool writable) {
  const auto found = ipc::find_range(variables_, known);
  if (found != variables_.end() &&
      found->second.variable->real.address + (known - found->first) != real.address) {
    throw Failure(Code::kSystem,
                  "a variable lies where another did before the broker replaced its ",
                  "worker; start the program again");
  }
  Known& entry = variables_[known];
  if (entry.users++ == 0)
    entry = {real.size, std::make_shared<Variable>(Variable{real, writable}), 1};
  if (writable || known != real.address) {
    first_watched_ = std::min(first_watched_, known);
    last_watched_ = std::max(last_watched_, known + real.size - 1);
  }
  return entry.variable;
}

void DriverVariables::remove(Address known) {
  const auto found = variables_.find(known);
  if (found != variables_.end() && --found->second.users == 0) variables_.erase(found);
}

void DriverVariables::restore(const EntryRef& entry) {
  const auto outcome = entry->outcome_as<CopyOutcome>();
  const auto found = variables_.find(outcome.known);
  if (found == variables_.end()) return;  // Its module was being unloaded.
  Variable& variable = *found->second.variable;
  variable.copy = context_.worker.variables.restore(outcome.block);
  variable.entry = entry;
  if (entry->state() == 0) return;
  const std::unique_ptr<DriverStream> stream = context_.worker.driver.create_stream(0);
  stream->copy(variable.real.address, variable.copy->address, variable.real.size);
  while (!stream->idle()) std::this_thread::yield();
}

Address DriverVariables::to_read(Address known) const {
  if (known < first_watched_ || known > last_watched_) return known;
  const auto found = ipc::find_range(variables_, known);
  if (found == variables_.end()) return known;
  return found->second.variable->real.address + (known - found->first);
}

Address DriverVariables::to_write(Address known, Written& written) {
  if (known < first_watched_ || known > last_watched_) return known;
  const auto found = ipc::find_range(variables_, known);
  if (found == variables_.end()) return known;
  Variable& variable = *found->second.variable;
  if (variable.writable && !variable.copy && !variable.obstacle) {
    try {
      variable.copy = context_.worker.variables.allocate(variable.real.size);
      variable.entry =
          context_.journal.add({Entry::Role::kCopy}, {},
                               ipc::bytes_of(CopyOutcome{found->first, variable.copy->facts()}));
    } catch (const Failure& failure) {
      if (ipc::is_device_fault(failure.code())) throw;
    }
    if (!variable.entry || !variable.copy->pages->kept)
      variable.obstacle = context_.journal.note_obstacle("there was no room for a variable's copy");
  }
  if (variable.entry) written.insert(found->second.variable);
  return to_read(known);
}

template <class Visit>
void DriverVariables::for_each_pointer(Bytes bytes, const Visit& visit) const {
  if (first_watched_ > last_watched_) return;
  for (std::size_t at = 0; at + sizeof(Address) <= bytes.size(); at += sizeof(Address)) {
    Address word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    if (word - first_watched_ <= last_watched_ - first_watched_ &&
        ipc::find_range(variables_, word) != variables_.end())
      visit(at, word);
  }
}

std::optional<std::vector<std::byte>> DriverVariables::to_pass(Bytes parameters, Written& written) {
  std::optional<std::vector<std::byte>> translated;
  for_each_pointer(parameters, [&](std::size_t at, Address known) {
    if (!translated) translated.emplace(parameters.begin(), parameters.end());
    const Address real = to_write(known, written);
    std::memcpy(&(*translated)[at], &real, sizeof real);
  });
  return translated;
}

void DriverVariables::note_stored(Bytes data) {
  for_each_pointer(data, [&](std::size_t /*at*/, Address known) {
    if (to_read(known) != known) {
      throw Failure(Code::kNotSupported, "the address of a __constant__ variable cannot be stored ",
                    "in memory after the broker has replaced its worker; start the program again");
    }
    stored_ = context_.journal.note_obstacle("it has stored a __constant__ variable's address");
  });
}

void DriverVariables::save(DriverStream& stream, const Written& written) {
  for (const std::shared_ptr<Variable>& variable : written) {
    stream.copy(variable->copy->address, variable->real.address, variable->real.size);
    variable->entry->set_state(1);
  }
}

}  // namespace ctxbroker::broker
