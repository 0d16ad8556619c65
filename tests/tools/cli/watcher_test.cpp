// Processes that go around the drop-in. An ordinary file plays the part of the driver's.
#include <unistd.h>

#include "tests/tools/cli/installation.hpp"
#include "tools/cli/launch.hpp"
#include "tools/cli/process_facts.hpp"

namespace ctxbroker::test {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

long lines(const std::string& text) { return std::ranges::count(text, '\n'); }

class Watcher : public Installation {
 protected:
  /// Launches a script in which `"$0" "$1" NAME` makes a context. It then stays until the test
  /// ends, and makes a last context, named "last", once the file `go_` exists.
  [[noreturn]] void launch(const std::string& script) const {
    const std::string ending = R"(
        while [ -e "$1" ] && [ ! -e "$2" ]; do sleep 0.02; done
        "$0" "$1" last)";
    cli::launch(cli::settle({}, drop_ins()), {"sh", "-c", script + ending, mapper_, device_, go_},
                device_);
  }

  [[nodiscard]] Process start(const std::string& script) const {
    return Process::fork([&] { launch(script); });
  }

  /// What is reported about the script's `contexts`, of which `expected` should be. The last
  /// context comes after those, so its report shows that the watcher has looked at them again.
  [[nodiscard]] std::string reports(const Process& job, long contexts, long expected) const {
    EXPECT_TRUE(
        eventually([&] { return lines(job.out()) == contexts && lines(job.err()) >= expected; }));
    write_file(go_, "");
    EXPECT_TRUE(eventually([&] { return job.err().find("(last)") != std::string::npos; }));
    const std::string text = job.err();
    EXPECT_EQ(lines(text), expected + 1) << text;
    return text.substr(0, text.rfind("ctxbroker: "));
  }

  [[nodiscard]] const std::string& mapper() const { return mapper_; }
  [[nodiscard]] const std::string& device() const { return device_; }

 private:
  std::string mapper_ = built("test-bin/map_file");
  std::string device_ = write_file(canonical(folder()) / "uvm", "x");
  std::string go_ = folder() / "go";
};

TEST_F(Watcher, ReportsAProcessOnceWithItsNameAsText) {
  const Process job = start("\"$0\" \"$1\" 'a) \x1b[2J\nb' &");
  const std::string report = reports(job, 1, 1);
  EXPECT_THAT(report, StartsWith("ctxbroker: process " + std::to_string(std::stoi(job.out())) +
                                 R"( (a) \x1b[2J\x0ab) has a CUDA context of its own)"));
  EXPECT_THAT(report, HasSubstr("RPATH"));
}

TEST_F(Watcher, ReportsTheCommandItself) {
  const Process job = start(R"(exec "$0" "$1" itself)");
  EXPECT_TRUE(eventually([&] { return lines(job.err()) == 1; }));
  EXPECT_THAT(job.err(), HasSubstr(std::to_string(job.pid()) + " (itself)"));
}

TEST_F(Watcher, BlamesAClearedEnvironment) {
  const Process job = start(R"(env -i "$0" "$1" bare &)");
  EXPECT_THAT(reports(job, 1, 1), HasSubstr("its LD_LIBRARY_PATH"));
}

TEST_F(Watcher, FindsAnOrphanInAnotherSession) {
  const Process job = start(R"((setsid "$0" "$1" orphan &))");
  EXPECT_THAT(reports(job, 1, 1), HasSubstr("(orphan)"));
}

TEST_F(Watcher, PassesOverBrokersStrangersAndOtherFiles) {
  write_file(device() + "-tools", "x");
  const Process job = start(R"("$0" "$1" ctxbrokerd & "$0" "$1-tools" near &)");
  const Process stranger({mapper(), device(), "stranger"});
  ASSERT_TRUE(eventually([&] { return lines(stranger.out()) == 1; }));
  EXPECT_EQ(reports(job, 2, 0), "");
}

TEST_F(Watcher, ReportsOnceInNestedJobs) {
  const Process job = Process::fork([&] {
    const cli::Job outer;
    cli::start_watcher(outer, drop_ins(), device());
    launch(R"("$0" "$1" inner &)");
  });
  EXPECT_THAT(reports(job, 1, 1), HasSubstr("(inner)"));
}

TEST_F(Watcher, HoldsOnlyStderrAndEndsWithTheCommand) {
  Process job(run_script("echo ready; exec sleep 1000"));
  ASSERT_TRUE(eventually([&] { return lines(job.out()) == 1; }));
  const auto holders = [&, command = job.pid()](int fd) {
    const auto file = [fd](pid_t pid) {
      return "/proc/" + std::to_string(pid) + "/fd/" + std::to_string(fd);
    };
    std::vector<pid_t> pids = cli::all_processes();
    std::erase_if(pids, [&](pid_t pid) {
      std::error_code gone;
      return pid == command || !std::filesystem::equivalent(file(pid), file(command), gone);
    });
    return pids;
  };
  EXPECT_TRUE(holders(STDOUT_FILENO).empty());
  const std::vector<pid_t> watchers = holders(STDERR_FILENO);
  ASSERT_EQ(watchers.size(), 1U);
  job.signal(SIGKILL);
  EXPECT_TRUE(eventually([&] { return !alive(watchers[0]); }));
}

}  // namespace
}  // namespace ctxbroker::test
