// Brokers in network namespaces of their own, as on separate machines.
#include <nlohmann/json.hpp>

#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

/// Starts the trainer's second broker in a namespace at the far end of a virtual cable.
constexpr std::string_view kTwoMachines = R"(
  export NCCL_SOCKET_IFNAME=near CTXBROKER_LINK_TIMEOUT=3
  unshare --net "$bin/ctxbrokerd" --detach --backend host --name default-1 --idle-exit 60
  far=$(cat "$CTXBROKER_DIR"/*default-1*.lock)
  ip link add near type veth peer name far netns "$far"
  ip address add 192.0.2.1/24 dev near
  ip link set near up
  ip link set lo up
  nsenter --target "$far" --net sh -ec 'ip address add 192.0.2.2/24 dev far; ip link set far up'
)";

class Namespaces : public Sandbox {
 protected:
  void SetUp() override {
    if (in_namespace("ip link add near type veth peer name far; nsenter --version").status != 0) {
      GTEST_SKIP() << "cannot make network namespaces";
    }
  }

  /// Runs a script that has no network but what it sets up. It may call `train`.
  [[nodiscard]] Outcome in_namespace(const std::string& script) const {
    const std::string preamble = R"(
      PATH="$PATH:/usr/sbin:/sbin"
      train() { "$bin/ctxbroker-train" "$text" --backend host --ranks 5 "$@"; }
    )";
    return run({"sh", "-c", R"(exec unshare --map-root-user --net sh -ec "$0")", preamble + script},
               {"bin=" + built("bin").string(), "text=" + write_file(folder() / "text", kProse)});
  }

  static std::vector<float> losses(const Outcome& outcome) {
    EXPECT_EQ(outcome.err, "");
    return nlohmann::json::parse(outcome.out).at("losses");
  }
};

TEST_F(Namespaces, BrokersTrainTogetherAndOneAloneNeedsNoNetwork) {
  const Outcome spread =
      in_namespace(std::string(kTwoMachines) + "train --brokers 2 --steps 10 --json");
  const Outcome alone = in_namespace("CTXBROKER_NAME=alone train --steps 10 --json");
  EXPECT_THAT(losses(spread), testing::Pointwise(testing::FloatNear(1e-4), losses(alone)));
}

TEST_F(Namespaces, ACutLinkEndsTheJobOnBothSides) {
  const Outcome outcome = in_namespace(std::string(kTwoMachines) + R"sh(
    train --brokers 2 --steps 1000000 > "$text.out" &
    until grep -qs step "$text.out"; do kill -0 $!; sleep 0.1; done
    ip link set near down
    until [ "$(grep -l 'was lost' "$CTXBROKER_DIR"/*.log | wc -l)" = 2 ]; do sleep 0.1; done
    wait $!
  )sh");
  EXPECT_TRUE(failed_with(outcome, "was lost"));
}

}  // namespace
}  // namespace ctxbroker::test
