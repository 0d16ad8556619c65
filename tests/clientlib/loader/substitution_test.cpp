// What a job gets when it loads libraries of NVIDIA's that are newer than ctxbroker. Their
// stand-ins return 77. A refusal is 5 in NCCL, 801 in the driver and 3 in NVML.
#include <gnu/libc-version.h>

#include <cstdlib>
#include <cstring>

#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

class Substitution : public Sandbox {
 protected:
  void SetUp() override {
    if (strverscmp(gnu_get_libc_version(), "2.35") < 0) GTEST_SKIP() << "needs glibc 2.35";
    setenv("CTXBROKER_BACKEND", "host", 1);
    setenv("LD_LIBRARY_PATH", driver_folder_.c_str(), 1);
    // AddressSanitizer refuses to start after any preloaded library.
    const char* const options = std::getenv("ASAN_OPTIONS");
    const std::string inherited = options != nullptr ? options : "";
    setenv("ASAN_OPTIONS", (inherited + ":verify_asan_link_order=0").c_str(), 1);
  }

  [[nodiscard]] Outcome in_job(Words command, const Words& environment = {}) const {
    command.insert(command.begin(), {launcher_, "run", "--devices", "2", "--"});
    Outcome outcome = run(command, environment);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return outcome;
  }

  /// The command that calls each function of a list of libraries and functions.
  static Words calls(Words pairs) {
    pairs.insert(pairs.begin(), built("test-bin/call_by_name"));
    return pairs;
  }

  /// What the refusal of these calls prints.
  static std::string refusals(const Words& names) {
    std::string lines;
    for (const std::string& name : names) lines += "ctxbroker: " + name + " is not supported\n";
    return lines;
  }

  void install_at(const fs::path& prefix) {
    create_directories(prefix / "bin");
    create_directories(prefix / "lib");
    for (const char* file :
         {"bin/ctxbroker", "bin/ctxbrokerd", "lib/libctxbroker.so.0", "lib/ctxbroker"}) {
      fs::copy(built(file), prefix / file, fs::copy_options::recursive);
    }
    launcher_ = prefix / "bin/ctxbroker";
  }

  [[nodiscard]] const std::string& launcher() const { return launcher_; }
  [[nodiscard]] const std::string& driver_folder() const { return driver_folder_; }
  static std::string nccl() { return built("test-bin/newer/wheel/libnccl.so.2"); }
  static std::string program() { return built("test-bin/newer_program"); }
  static std::string module() { return built("test-bin/libnewer_module.so"); }

 private:
  std::string launcher_ = built("bin/ctxbroker");
  std::string driver_folder_ = built("test-bin/newer/driver");
};

TEST_F(Substitution, StartsAProgramThatIsLinkedToNewerCalls) {
  ASSERT_EQ(run({program()}).out, "77 77 77 77 77 ");
  const Outcome outcome = in_job({program()});
  EXPECT_EQ(outcome.out, "5 801 3 801 0 ");
  EXPECT_EQ(outcome.err, refusals({"ncclNewer", "cuNewer", "nvmlNewer", "cuvidCreateDecoder"}));
}

TEST_F(Substitution, OpensALibraryThatIsLinkedToNewerCalls) {
  EXPECT_EQ(in_job(calls({module(), "call_all"})).out, "5 801 3 801 0 0 ");
}

TEST_F(Substitution, OpensThatLibraryAfterNcclByItsPath) {
  EXPECT_EQ(in_job(calls({nccl(), "ncclGroupStart", module(), "call_all"})).out,
            "0 5 801 3 801 0 0 ");
}

TEST_F(Substitution, OpensThatLibraryAfterAnNcclWithNoNewerCall) {
  const std::string older = folder() / "libnccl.so.2";
  fs::copy_file(driver_folder() + "/libnvcuvid.so.1", older);
  EXPECT_EQ(in_job(calls({older, "ncclGroupStart", module(), "call_all"})).out,
            "0 5 801 3 801 0 0 ");
}

TEST_F(Substitution, RefusesNewerCallsThatAreLookedUpAndSaysSoOnce) {
  const Outcome outcome =
      in_job(calls({nccl(), "ncclNewer", "libcuda.so.1", "cuNewer", "libcuda.so", "cuNewer",
                    "libnvidia-ml.so.1", "nvmlNewer"}));
  EXPECT_EQ(outcome.out, "5 801 801 3 ");
  EXPECT_EQ(outcome.err, refusals({"ncclNewer", "cuNewer", "nvmlNewer"}));
}

TEST_F(Substitution, InventsNoFunctionAndNoLibrary) {
  EXPECT_EQ(in_job(calls({nccl(), "ncclNever", "libcuda.so.1", "cuNever", folder() / "libnccl.so.2",
                          "ncclGroupStart", folder() / "libnvcuvid.so.1", "cuvidCreateDecoder"}))
                .out,
            "no function no function no library no library ");
}

TEST_F(Substitution, GivesOurNcclForEachNameOfNvidias) {
  for (const char* name : {"libnccl.so", "libnccl.so.2.99.1", "libnccl-0123abcd.so.2.99"}) {
    const std::string copy = folder() / name;
    fs::copy_file(nccl(), copy);
    EXPECT_EQ(in_job(calls({copy, "ncclGroupStart", copy, "ncclNewer"})).out, "0 5 ") << name;
  }
}

TEST_F(Substitution, LeavesAPluginOfNcclAlone) {
  const std::string plugin = folder() / "libnccl-net.so";
  fs::copy_file(nccl(), plugin);
  EXPECT_EQ(in_job(calls({plugin, "ncclNewer"})).out, "77 ");
}

TEST_F(Substitution, SurvivesADamagedLibrary) {
  const std::string copy = folder() / "libnccl.so.2";
  fs::copy_file(nccl(), copy);
  fs::resize_file(copy, 1000);
  EXPECT_EQ(in_job(calls({copy, "ncclGroupStart"})).out, "0 ");
  fs::resize_file(copy, 70);
  EXPECT_EQ(in_job(calls({copy, "ncclGroupStart"})).out, "no library ");
}

TEST_F(Substitution, RefusesTheVideoCodecs) {
  const Outcome outcome = in_job(calls(
      {driver_folder() + "/libnvcuvid.so", "cuvidCreateDecoder", "libnvidia-encode.so.1",
       "NvEncodeAPICreateInstance", "libnvidia-opticalflow.so.1", "NvOFAPICreateInstanceCuda"}));
  EXPECT_EQ(outcome.out, "801 2 2 ");
  EXPECT_EQ(outcome.err, refusals({"cuvidCreateDecoder", "NvEncodeAPICreateInstance",
                                   "NvOFAPICreateInstanceCuda"}));
}

TEST_F(Substitution, LetsTheDropInReachNvidiasDriver) {
  // With the CUDA backend, the drop-in asks NVIDIA's driver for its version.
  for (const std::string& name :
       {std::string("libcuda.so.1"), built("lib/ctxbroker/libcuda.so.1").string()}) {
    EXPECT_EQ(in_job({"env", "CTXBROKER_BACKEND=cuda", built("test-bin/call_by_name"), name,
                      "cuNewer", name, "cuDriverGetVersion"})
                  .out,
              "801 77 ");
  }
}

TEST_F(Substitution, LeavesTheDriverAloneThatIsOpenedByItsPath) {
  EXPECT_EQ(in_job(calls({driver_folder() + "/libcuda.so.1", "cuNewer"})).out, "77 ");
}

TEST_F(Substitution, LeavesNvmlAloneWithoutVirtualDevices) {
  EXPECT_EQ(run({launcher(), "run", "--", program()}).out, "5 801 77 801 0 ");
}

TEST_F(Substitution, LeavesAProgramAloneThatHasDroppedTheDropIns) {
  EXPECT_EQ(in_job({"env", "LD_PRELOAD=", "LD_LIBRARY_PATH=" + driver_folder(), program()}).out,
            "77 77 77 77 77 ");
}

TEST_F(Substitution, GivesDoctorNvidiasNccl) {
  const Outcome outcome = run({launcher(), "run", "--", launcher(), "doctor", "--backend", "cuda"},
                              {"CTXBROKER_NCCL=" + nccl()});
  EXPECT_THAT(outcome.out, HasSubstr("NCCL 9.99.0 at " + nccl())) << outcome.err;
}

TEST_F(Substitution, WorksFromAPathWithASpaceAndFromALongOne) {
  for (const std::string& name : {std::string("a b"), std::string(250, 'x')}) {
    install_at(folder() / name);
    EXPECT_EQ(in_job({launcher(), "run", "--", program()}).out, "5 801 3 801 0 ") << name;
  }
}

TEST_F(Substitution, NamesTheAuditLibraryOnceWhenNested) {
  EXPECT_EQ(in_job({launcher(), "run", "--", "printenv", "LD_AUDIT"}).out,
            built("lib/ctxbroker/libctxbroker-loader.so.0").string() + '\n');
}

TEST_F(Substitution, StartsAProgramWithLargeStaticTlsOnceAndAsItWasCalled) {
  const std::string script = write_file(
      folder() / "script", "#!/bin/sh\necho \"$0 $1 $(cat /proc/$$/comm) $GLIBC_TUNABLES\"");
  fs::permissions(script, fs::perms::owner_all);
  const std::string preload = "LD_PRELOAD=" + built("test-bin/liblarge_tls.so").string();
  const Outcome outcome =
      in_job({"env", preload, script, "a b"}, {"GLIBC_TUNABLES=glibc.malloc.perturb=0"});
  EXPECT_EQ(outcome.out, script + " a b script glibc.malloc.perturb=0\n");
  EXPECT_EQ(outcome.err, "");
}

}  // namespace
}  // namespace ctxbroker::test
