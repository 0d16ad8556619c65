// ctxbroker: its command line. docs/running.md is the manual.
#include <algorithm>
#include <cstdio>
#include <span>
#include <string_view>

#include "tools/cli/launch.hpp"
#include "tools/cli/settings.hpp"
#include "tools/cli/settings_text.hpp"
#include "tools/common/command_line.hpp"
#include "tools/common/numbers.hpp"
#include "tools/common/run_tool.hpp"

namespace ctxbroker::cli {
namespace {

using Words = std::vector<std::string>;

constexpr const char* kVersion = "ctxbroker " CTXBROKER_VERSION;

/// Shows the command in the usage line of `run`. CLI11 never sees that part.
class RunFormatter : public CLI::Formatter {
 public:
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override {
    return "Usage: ctxbroker run [OPTIONS] -- COMMAND...\n";
  }
};

CLI::App& add_subcommand(CLI::App& app, const std::string& name, const std::string& help) {
  CLI::App& subcommand = *app.add_subcommand(name, help);
  subcommand.set_version_flag("--version", kVersion);
  return subcommand;
}

void add_choices(CLI::App& app, Choices& choices) {
  app.add_option_function<std::string>(
         "--broker", [&choices](const std::string& name) { choices.broker = name; },
         "The broker to use (default: $CTXBROKER_NAME, else default)")
      ->type_name("NAME");
  const auto add_count = [&](const char* flag, std::optional<int>& count, const char* help) {
    const auto store = [flag, &count](const std::string& text) {
      count = static_cast<int>(tools::parse_number(flag, text, 1, 256));
    };
    app.add_option_function<std::string>(flag, store, help)->type_name("N");
  };
  add_count("--devices", choices.devices, "Show this many virtual devices, spread over the GPUs");
  add_count("--brokers", choices.brokers,
            "Spread each GPU's virtual devices over this many brokers");
  tools::add_backend_option(app, choices.backend);
}

/// The options of every subcommand, which must outlive parsing.
struct Options {
  Choices choices;
  bool json = false;
  bool systemd = false;
};

CLI::App& add_run(CLI::App& app, Options& options) {
  CLI::App& run = add_subcommand(app, "run", "Run a command, and its children, through the broker");
  run.formatter(std::make_shared<RunFormatter>());
  run.footer(
      "The exit status is the command's, or 125 if ctxbroker fails, 126 if the command cannot be\n"
      "run, and 127 if it is not found.\n\n"
      "Example:\n  ctxbroker run -- python train.py");
  run.allow_extras();  // For a better message than CLI11's.
  add_choices(run, options.choices);
  return run;
}

void add_env(CLI::App& app, Options& options) {
  CLI::App& env = add_subcommand(app, "env", "Print the environment variables that `run` sets");
  env.footer("Example:\n  eval \"$(ctxbroker env)\"");
  add_choices(env, options.choices);
  CLI::Option* const json =
      env.add_flag("--json", options.json, "Print one JSON object, as for a notebook kernel");
  env.add_flag("--systemd", options.systemd, "Print an EnvironmentFile")->excludes(json);
}

void check_command(const Words& extras, const Words& command) {
  if (!extras.empty() && extras[0].starts_with('-')) {
    throw std::invalid_argument("there is no option " + extras[0] + "; see ctxbroker run --help");
  }
  if (!extras.empty() || command.empty()) {
    throw std::invalid_argument("give the command after --, as in: ctxbroker run -- python a.py");
  }
}

void print_settings(const Options& options) {
  const auto format = options.json ? as_json : options.systemd ? as_systemd : as_shell;
  std::fputs(format(settle(options.choices, installed_drop_ins()).variables).c_str(), stdout);
}

void run_command_line(std::span<char*> words, bool launching) {
  Options options;
  CLI::App app("Runs CUDA programs through a broker that holds the only context of their GPU.",
               "ctxbroker");
  app.footer("Example:\n  ctxbroker run -- python train.py");
  app.set_version_flag("--version", kVersion);
  app.require_subcommand(0, 1);
  const CLI::App& run = add_run(app, options);
  add_env(app, options);

  // CLI11 would take the command's words apart.
  const auto own = launching ? std::ranges::find(words, std::string_view("--")) : words.end();
  const Words command(own == words.end() ? own : own + 1, words.end());
  if (!tools::parse(app, static_cast<int>(own - words.begin()), words.data())) return;

  if (run.parsed()) {
    check_command(run.remaining(), command);
    launch(settle(options.choices, installed_drop_ins()), command);
  }
  if (!app.got_subcommand("env")) {
    throw std::invalid_argument("a subcommand is missing; see ctxbroker --help");
  }
  print_settings(options);
}

}  // namespace
}  // namespace ctxbroker::cli

int main(int argc, char** argv) {
  using namespace ctxbroker;
  const std::span words(argv, static_cast<std::size_t>(argc));
  const bool launching = words.size() > 1 && words[1] == std::string_view("run");
  const int status = tools::run_tool([&] { cli::run_command_line(words, launching); });
  return launching && status != 0 ? cli::kLauncherFailed : status;
}
