#include "tools/cli/report_text.hpp"

#include <algorithm>
#include <cmath>

#include "tools/common/numbers.hpp"
#include "util/printable.hpp"

namespace ctxbroker::cli {
namespace {

using std::to_string;
using tools::round_size;
using util::printable;

std::string padded(std::string text, std::size_t width) {
  text.resize(std::max(width, text.size()), ' ');
  return text;
}

std::string age(double seconds) {
  const auto whole = static_cast<long>(seconds);
  if (whole < 120) return to_string(whole) + " s";
  if (whole < 120L * 60) return to_string(whole / 60) + " min";
  if (whole < 48L * 3600) return to_string(whole / 3600) + " h";
  return to_string(whole / (24L * 3600)) + " days";
}

/// Such as "0,2-5". The ordinals must be sorted.
std::string ranges_of(const std::vector<int>& ordinals) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < ordinals.size(); first = ++last) {
    while (last + 1 < ordinals.size() && ordinals[last + 1] == ordinals[last] + 1) ++last;
    text += (text.empty() ? "" : ",") + to_string(ordinals[first]);
    if (last > first) text += (last > first + 1 ? '-' : ',') + to_string(ordinals[last]);
  }
  return text;
}

const char* state_of(const ClientStatus& client) {
  if (!client.attached) return "exited";
  if (client.blocked) return "blocked";
  if (client.running) return "running";
  return client.waiting_for.empty() ? "idle" : "waiting";
}

std::string limit_of(const ClientStatus& client) {
  if (client.limit_bytes == 0) return "";
  return round_size(client.limited_bytes) + '/' + round_size(client.limit_bytes);
}

/// What faults have done to the client, and would do.
std::string notes_on(const ClientDetails& details) {
  std::string notes;
  const auto add = [&](const std::string& note) { notes += (notes.empty() ? "" : "; ") + note; };
  if (details.recover) add("--recover");
  if (details.faults != 0) add("outlived " + counted(details.faults, "fault"));
  if (!details.not_restorable.empty()) {
    add("could not be restored in a new worker: " + printable(details.not_restorable));
  }
  return notes;
}

/// Puts a column before the last one, unless all its cells are empty.
void add_if_used(std::vector<Column>& columns, std::vector<Lines>& rows, const Column& column,
                 const Lines& cells) {
  if (std::ranges::all_of(cells, &std::string::empty)) return;
  columns.insert(columns.end() - 1, column);
  for (std::size_t index = 0; index < rows.size(); ++index) {
    rows[index].insert(rows[index].end() - 1, cells[index]);
  }
}

/// With `rates`, for `top`.
Lines client_table(const Survey& survey, const Rates* rates, std::size_t width) {
  std::vector<Column> columns{
      {.heading = "PID", .numeric = true},
      {.heading = "JOB", .expendable = 6},
      {.heading = "BROKER", .expendable = 5},
      {.heading = "GPU", .expendable = 2},
      {.heading = "DEVICES"},
      {.heading = "MEMORY", .numeric = true},
      {.heading = "PINNED", .numeric = true, .expendable = 8},
      {.heading = "LIMIT", .numeric = true, .expendable = 4},
      {.heading = rates != nullptr ? "LAUNCHES/S" : "LAUNCHES",
       .numeric = true,
       .expendable = rates != nullptr ? 1 : 3},
      {.heading = "STATE", .expendable = 7},
      {.heading = "WAITING FOR", .expendable = 9, .caption = "waiting for "},
      {.heading = "COMMAND"}};

  std::vector<std::pair<const SurveyedBroker*, const ClientStatus*>> clients;
  for (const SurveyedBroker& broker : survey.brokers) {
    for (const ClientStatus& client : broker.clients) clients.emplace_back(&broker, &client);
  }
  if (clients.empty()) return {};
  if (rates != nullptr) {
    std::ranges::stable_sort(clients, std::greater(),
                             [](const auto& each) { return each.second->device_bytes; });
  }

  std::vector<Lines> rows;
  Lines notes;
  bool marked = false;
  for (const auto& [broker, client] : clients) {
    const bool several = survey.on_several_devices.contains(client->pid);
    marked = marked || several;
    rows.push_back(
        {to_string(client->pid), printable(client->job), broker->name, gpu_label(*broker),
         ranges_of(client->devices) + (several ? "*" : ""), round_size(client->device_bytes),
         round_size(client->pinned_bytes), limit_of(*client),
         rates != nullptr ? to_string(std::llround(rates->at({broker->pid, client->session})))
                          : to_string(client->launches),
         state_of(*client), printable(client->waiting_for),
         printable(client->command.empty() ? client->name : client->command)});
    notes.push_back(notes_on(broker->client_details.at(client->session)));
  }
  add_if_used(columns, rows, {.heading = "NOTES", .expendable = 10, .caption = "notes: "}, notes);
  Lines lines = lay_out(columns, rows, width);
  if (marked)
    lines.emplace_back("* Has used several devices. In a rank, that is often a stray cuda:0.");
  return lines;
}

std::string memory_of(const BrokerStatus& broker) {
  return round_size(broker.device_bytes) + " of " + round_size(broker.device_memory_bytes);
}

void add_broker(Lines& lines, const SurveyedBroker& broker) {
  const auto add = [&](const char* label, const std::string& value) {
    if (!value.empty()) lines.push_back("  " + padded(label, 17) + printable(value));
  };
  lines.push_back(title(broker) + ": " + std::string(name_of(broker.state)));
  add("GPU", broker.gpu + (broker.device.empty() ? "" : ", " + broker.device));
  add("release", broker.release);
  add("pid", to_string(broker.pid) +
                 (broker.worker_pid == 0 ? "" : ", worker " + to_string(broker.worker_pid)));
  if (broker.state == BrokerState::kReady) {
    add("memory", memory_of(broker));
    add("kernel stacks", round_size(broker.details.stack_bytes) + " beyond the default");
    add("device heap", round_size(broker.details.heap_bytes));
    add("clients", to_string(broker.clients.size()) + " of at most " +
                       to_string(broker.max_sessions) + "; " + to_string(broker.sessions_served) +
                       " since it started");
    add("contexts spared", to_string(broker.contexts_spared));
    add("launches", to_string(broker.launches));
    add("asserts survived", to_string(broker.details.contained_asserts));
    std::string refused;
    for (const auto& [call, count] : broker.refused_calls) {
      refused += (refused.empty() ? "" : ", ") + call + " (" + to_string(count) + ')';
    }
    add("refused calls", refused.empty() ? "none" : refused);
    for (const ClientStatus& client : broker.clients) {
      if (!client.blocked) continue;
      add("blocked", "pid " + to_string(client.pid) + " cannot load code until " +
                         client.waiting_for + "; `ctxbroker kill PID` ends a process");
    }
  }
  if (has_history(broker)) {
    add("running for", age(broker.seconds));
    add("restarts", to_string(broker.restarts));
    if (broker.restarts != 0) {
      add("last restart",
          restart_text(broker.details.sessions_restored, broker.details.sessions_lost));
    }
    add("last fault", broker.last_fault);
  }
  add("log", broker.log_file);
}

}  // namespace

std::string no_broker_text(const Survey& survey) {
  if (survey.filtered_out == 0) return "No broker runs in " + printable(socket_folder()) + '.';
  return "No broker matches; `ctxbroker status` lists the " + to_string(survey.filtered_out) +
         " that " + (survey.filtered_out == 1 ? "runs." : "run.");
}

std::string restart_text(std::uint64_t restored, std::uint64_t lost) {
  return counted(restored, "session") + " restored, " + to_string(lost) + " lost";
}

Lines unlisted_text(const Survey& survey) {
  Lines lines;
  for (const BrokerStatus& broker : survey.brokers) {
    if (broker.state == BrokerState::kReady) continue;
    const bool passing =
        broker.state == BrokerState::kStarting || broker.state == BrokerState::kRestarting;
    const std::string state = broker.state == BrokerState::kOtherVersion
                                  ? "release " + printable(broker.release)
                                  : std::string(name_of(broker.state));
    lines.push_back("Not listed: " + title(broker) + " is " + state + "; see `ctxbroker " +
                    (passing ? "status`." : "doctor`."));
  }
  return lines;
}

Lines clients_text(const Survey& survey, std::size_t width) {
  if (survey.brokers.empty()) return {no_broker_text(survey)};
  Lines lines = client_table(survey, nullptr, width);
  const Lines unlisted = unlisted_text(survey);
  if (lines.empty() && unlisted.empty()) return {"No client is attached."};
  lines.insert(lines.end(), unlisted.begin(), unlisted.end());
  return lines;
}

Lines frame_text(const Survey& survey, const Rates& rates, std::size_t width) {
  if (survey.brokers.empty()) return {no_broker_text(survey)};
  Lines lines = unlisted_text(survey);
  for (const BrokerStatus& broker : survey.brokers) {
    if (broker.state != BrokerState::kReady) continue;
    lines.push_back(title(broker) + ": " + counted(broker.clients.size(), "client") + ", " +
                    memory_of(broker) + ", " + counted(broker.restarts, "restart"));
  }
  const Lines table = client_table(survey, &rates, width);
  if (!table.empty()) lines.emplace_back();
  lines.insert(lines.end(), table.begin(), table.end());
  return lines;
}

Lines brokers_text(const Survey& survey) {
  if (survey.brokers.empty()) return {no_broker_text(survey)};
  Lines lines;
  for (const SurveyedBroker& broker : survey.brokers) {
    if (!lines.empty()) lines.emplace_back();
    add_broker(lines, broker);
  }
  return lines;
}

Lines findings_text(const std::vector<Finding>& findings) {
  Lines lines;
  for (const Finding& finding : findings) {
    const std::string start =
        padded(std::string(name_of(finding.level)), 9) + padded(finding.check, 15);
    lines.push_back(start + printable(finding.found));
    if (finding.cure.empty()) continue;
    lines.push_back(std::string(start.size(), ' ') + "To mend it: " + printable(finding.cure));
  }
  return lines;
}

}  // namespace ctxbroker::cli
