#include "broker/image/prepared_image.hpp"

#include "broker/image/fatbin.hpp"
#include "ipc/nvidia/image.hpp"

namespace ctxbroker::broker {
namespace {

// CUjitInputTypes.
constexpr std::uint32_t kPtxInput = 1, kFatbinInput = 2;

/// Only fatbins come several at a time.
std::vector<std::vector<std::byte>> split_images(Bytes blob) {
  std::vector<std::vector<std::byte>> images;
  for (bool more = true; more;) {
    const ipc::ImageExtent extent = ipc::measure_image(blob.data(), blob.size());
    std::vector<std::byte>& image = images.emplace_back(extent.size + 1);
    std::ranges::copy(ipc::take_bytes(blob, extent.size), image.begin());
    more = extent.kind == ipc::ImageKind::kFatbin && !blob.empty();
  }
  return images;
}

/// Whether it is CU_JIT_TARGET or CU_JIT_FALLBACK_STRATEGY.
bool changes_the_choice(const ipc::JitOption& option) {
  return option.option == 9 || option.option == 10;
}

/// Empty if it fails. Loading the input as it is then gives the driver's own error and log.
std::vector<std::byte> compile(Driver& driver, std::uint32_t type, PreparedImage& image) try {
  const std::unique_ptr<DriverLinker> linker = driver.create_linker(image.source.options);
  linker->add(type, image.source.images[0], "", {}, image.log);
  return linker->complete(image.log);
} catch (const Failure& failure) {
  if (ipc::is_device_fault(failure.code())) throw;
  return {};
}

/// Empty if the source is not understood.
std::vector<std::byte> make_cubin(Driver& driver, ipc::ImageKind kind, PreparedImage& image) {
  if (kind == ipc::ImageKind::kText) return compile(driver, kPtxInput, image);
  if (std::ranges::any_of(image.source.options, changes_the_choice)) return {};
  FatbinChoice choice = choose_from_fatbin(
      image.source.images[0], static_cast<std::uint32_t>(driver.device().compute_capability));
  // The compiler gets the whole fatbin, which also holds the options for its PTX.
  if (choice.kind == FatbinChoice::Kind::kPtx && image.source.images.size() == 1)
    return compile(driver, kFatbinInput, image);
  return std::move(choice.cubin);
}

}  // namespace

std::size_t PreparedImage::bytes() const {
  std::size_t total = 0;
  for (const std::vector<std::byte>& image : source.images) total += image.size();
  return total;
}

PreparedImage prepare_image(Driver& driver, Bytes blob, std::vector<ipc::JitOption> options) {
  PreparedImage image{{split_images(blob), std::move(options)}};
  const ipc::ImageKind kind = ipc::measure_image(blob.data(), blob.size()).kind;
  if (kind == ipc::ImageKind::kCubin || kind == ipc::ImageKind::kHostLibrary) {
    image.facts = read_image_facts(image.source.images[0]);
    return image;
  }
  std::vector<std::byte> cubin = make_cubin(driver, kind, image);
  try {
    const ipc::ImageExtent extent = ipc::measure_image(cubin.data(), cubin.size());
    if (extent.kind == ipc::ImageKind::kCubin) image.facts = read_image_facts(cubin);
    cubin.resize(extent.size + 1);
    cubin.back() = {};
  } catch (const Failure&) {  // NOLINT(bugprone-empty-catch): it stays without facts.
  }
  if (!image.facts) return {std::move(image.source)};
  image.source.images.clear();
  image.source.images.push_back(std::move(cubin));
  return image;
}

}  // namespace ctxbroker::broker
