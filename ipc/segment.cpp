#include "ipc/segment.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <boost/interprocess/mapped_region.hpp>

#include "ipc/base/bytes.hpp"
#include "ipc/base/failure.hpp"

namespace ctxbroker::ipc {
namespace {

namespace bip = boost::interprocess;

constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

struct Mappable {
  int fd;
  [[nodiscard]] bip::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
};

}  // namespace

Fd create_shared_memory(const char* name, std::size_t size) {
  Fd fd(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ftruncate(fd.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(fd.get(), F_ADD_SEALS, kSeals) != 0) {
    throw Failure::system("create shared memory");
  }
  return fd;
}

Segment::Segment(const Fd& fd, std::size_t size, std::uint64_t address) {
  struct stat status {};
  const int seals = fcntl(fd.get(), F_GET_SEALS);
  if (seals < 0 || (seals & kSeals) != kSeals || fstat(fd.get(), &status) != 0 || size == 0 ||
      static_cast<std::size_t>(status.st_size) != size) {
    throw Failure(Code::kProtocol, "shared memory is not sealed at ", size, " bytes");
  }
  // Whole pages, or ThreadSanitizer remembers the last one's accesses after it is unmapped.
  const std::size_t mapped = round_up(size, bip::mapped_region::get_page_size());
  try {
    region_ = std::make_unique<bip::mapped_region>(Mappable{fd.get()}, bip::read_write, 0, mapped,
                                                   reinterpret_cast<void*>(address),
                                                   address != 0 ? MAP_FIXED : 0);
  } catch (const bip::interprocess_exception& error) {
    throw Failure::system("map shared memory", error.get_native_error());
  }
}

Segment::Segment(Segment&&) noexcept = default;
Segment::~Segment() = default;

void* Segment::data() const { return region_->get_address(); }

void Segment::hide_from_children() const { madvise(data(), region_->get_size(), MADV_DONTFORK); }

void Segment::forget() {
  // Reusing the object's storage ends its life without running its destructor.
  std::construct_at(region_.get());
}

}  // namespace ctxbroker::ipc
