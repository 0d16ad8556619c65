// Reading the cache that ldconfig writes.
#include "ipc/nvidia/loader_cache.hpp"

#include "tests/tools/tool_support.hpp"

namespace ctxbroker::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;
using testing::IsEmpty;

class LoaderCache : public Sandbox {
 protected:
  static constexpr const char* kName = "libnvcuvid.so.1";

  [[nodiscard]] std::string library_in(const std::string& name) const {
    return folder() / name / kName;
  }

  /// Makes a cache of these folders, each with a copy of the library, and returns its path.
  [[nodiscard]] std::string make_cache(const Words& names, const std::string& format) const {
    std::string list;
    for (const std::string& name : names) {
      create_directories(folder() / name);
      copy_file(built("test-bin/newer/driver") / kName, library_in(name),
                fs::copy_options::skip_existing);
      list += (folder() / name).string() + '\n';
    }
    std::string cache = folder() / "cache";
    const Outcome outcome = run({"/sbin/ldconfig", "-X", "-i", "-c", format, "-C", cache, "-f",
                                 write_file(folder() / "list", list)});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return cache;
  }

  /// Leaves out the copies that this machine has installed.
  [[nodiscard]] Words read(const std::string& cache) const {
    Words paths = ipc::cached_libraries(kName, cache);
    std::erase_if(paths, [&](const auto& path) { return !path.starts_with(folder().native()); });
    return paths;
  }
};

TEST_F(LoaderCache, GivesTheLoadersOrder) {
  for (const std::string format : {"new", "compat"}) {
    EXPECT_THAT(read(make_cache({"a", "b"}, format)),
                ElementsAre(library_in("a"), library_in("b")));
    EXPECT_THAT(read(make_cache({"b", "a"}, format)),
                ElementsAre(library_in("b"), library_in("a")));
  }
}

TEST_F(LoaderCache, FindsNothingInAFileThatIsMissingOrCutShort) {
  EXPECT_THAT(read(folder() / "missing"), IsEmpty());
  const std::string cache = make_cache({"a"}, "new");
  for (const int size : {100, 48, 10, 0}) {
    fs::resize_file(cache, size);
    EXPECT_THAT(read(cache), IsEmpty());
  }
}

}  // namespace
}  // namespace ctxbroker::test
