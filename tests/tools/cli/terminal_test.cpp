// `ctxbroker run` and `top` under a shell with job control, on a pseudo-terminal.
#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>

#include "tests/tools/cli/installation.hpp"

namespace ctxbroker::test {
namespace {

class Terminal : public Installation {
 protected:
  ~Terminal() override { close(master_); }

  /// Starts bash on `script`, in which $0 is ctxbroker and $1 is `argument`.
  [[nodiscard]] Process shell(const std::string& script, const std::string& argument) const {
    EXPECT_EQ(unlockpt(master_), 0);
    return Process::fork([&] {
      setsid();
      const int terminal = open(ptsname(master_), O_RDWR | O_CLOEXEC);
      for (const int fd : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(terminal, fd);
      for (const int signal : {SIGINT, SIGTSTP}) std::signal(signal, SIG_DFL);
      execlp("bash", "bash", "-mc", script.c_str(), program().c_str(), argument.c_str(), nullptr);
    });
  }

  void type(std::string_view keys) const { ASSERT_GT(write(master_, keys.data(), keys.size()), 0); }

  testing::AssertionResult shows(const std::string& text) {
    const bool shown = eventually([&] {
      std::array<char, 256> bytes{};
      const ssize_t count = read(master_, bytes.data(), bytes.size());
      if (count > 0) screen_.append(bytes.data(), static_cast<std::size_t>(count));
      return screen_.find(text) != std::string::npos;
    });
    return testing::AssertionResult(shown) << screen_;
  }

  [[nodiscard]] const std::string& screen() const { return screen_; }

 private:
  int master_ = posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC);
  std::string screen_;
};

TEST_F(Terminal, DeliversCtrlCOnceAndSparesTheBroker) {
  // The loop runs only builtins, so the trap cannot be lost in a child or a blocked read.
  Process bash = shell(R"("$0" run -- sh -c "$1"; exit)",
                       R"(n=0; trap 'n=$((n + 1))' INT; echo ready; while [ $n = 0 ]; do :; done
                          echo caught; read line; echo "$line after $n.")");
  ASSERT_TRUE(shows("ready"));
  type("\x03");
  ASSERT_TRUE(shows("caught"));
  type("hello\n");
  EXPECT_TRUE(shows("hello after 1."));
  EXPECT_EQ(bash.wait().status, 0);
  EXPECT_EQ(brokers().size(), 1U);
}

TEST_F(Terminal, StopsAndResumesTheCommand) {
  Process bash = shell(R"("$0" run -- sh -c "$1"; echo "status $?."; fg >/dev/null)",
                       R"(echo ready; read line </dev/tty; exit "$line")");
  ASSERT_TRUE(shows("ready"));
  type("\x1a");
  ASSERT_TRUE(shows("status " + std::to_string(128 + SIGTSTP) + '.'));
  type("7\n");
  EXPECT_EQ(bash.wait().status, 7);
}

TEST_F(Terminal, TopRedrawsWithinTheScreenAndEndsOnCtrlC) {
  const Session session;
  Process top = shell(R"(stty rows 3 cols 40; TERM=xterm exec "$0" top --interval "$1")", "0.01");
  ASSERT_TRUE(shows("more lines; `ctxbroker ps` shows all\x1b[K\r\n\x1b[J\x1b[Hbroker default"));
  EXPECT_TRUE(shows("\x1b[Hbroker default on host-0: 1 client, ...\x1b[K"));
  type("\x03");
  EXPECT_EQ(top.wait().status, 128 + SIGINT);
  // No private mode, such as a hidden cursor or the other screen, needs to be set back.
  EXPECT_EQ(screen().find("\x1b[?"), std::string::npos);
}

}  // namespace
}  // namespace ctxbroker::test
