#include "clientlib/cuda/memory/host_pages.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "clientlib/core/event.hpp"

namespace ctxbroker::cuda {
namespace {

using namespace std::chrono_literals;

/// The last pages at these addresses go after the work that was queued before, in a gap between all
/// clients' kernels.
void attach_when_free(core::Session& session, const ipc::Fd& pages, Address address,
                      std::uint64_t size) {
  constexpr auto kPatience = 10s;
  for (std::optional<ipc::Clock::time_point> deadline;; std::this_thread::sleep_for(1ms)) {
    try {
      return session.pinned.attach(pages, address, size);
    } catch (const Failure& failure) {
      if (failure.code() != Code::kAddressTaken) throw;
    }
    if (!deadline) {
      session.progress.wait_for_all();
      deadline = ipc::Clock::now() + kPatience;
    }
    session.channel.call(ipc::Flush{});
    if (ipc::Clock::now() > *deadline)
      refuse("mapping host pages at addresses that the broker has not let go of after 10 s");
  }
}

/// The broker cannot tell that two sessions map the same pages, and one's kernel may wait for the
/// other's. An event that is named after the pages makes them a unit.
std::shared_ptr<core::Event> join_other_users(const core::SessionRef& session,
                                              const ipc::Fd& pages) {
  struct stat status {};
  if (fstat(pages.get(), &status) != 0) throw Failure::system("identify host pages");
  auto event = std::make_shared<core::Event>(session, false);
  event->share({status.st_dev, status.st_ino});
  return event;
}

}  // namespace

ipc::Fd create_host_pages(std::uint64_t size) {
  require(size != 0 && size % ipc::kPageBytes == 0, "physical memory comes in pages of 2 MiB");
  core::PinnedPool::check_size(size);
  return ipc::create_shared_memory("ctxbroker-pinned", size);
}

std::uint64_t size_of_host_pages(int descriptor) {
  const int seals = fcntl(descriptor, F_GET_SEALS);
  struct stat status {};
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(descriptor, &status) != 0) return 0;
  const auto size = static_cast<std::uint64_t>(status.st_size);
  return size % ipc::kPageBytes == 0 ? size : 0;
}

std::shared_ptr<void> map_host_pages(const core::SessionRef& session, const ipc::Fd& pages,
                                     Address address, std::uint64_t size, bool shareable) {
  const auto joined = shareable ? join_other_users(session, pages) : nullptr;
  attach_when_free(*session, pages, address, size);
  std::shared_ptr<void> mapping(pointer_to(address), [session, size, joined](void* start) {
    session->pinned.detach(address_of(start));
    std::ignore = mmap(start, size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  });
  if (mmap(mapping.get(), size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, pages.get(), 0) ==
      MAP_FAILED)
    throw Failure::system("map host pages");
  return mapping;
}

}  // namespace ctxbroker::cuda
