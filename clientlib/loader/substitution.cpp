#include "clientlib/loader/substitution.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "clientlib/loader/elf_file.hpp"
#include "clientlib/loader/generated_library.hpp"
#include "clientlib/loader/own_files.hpp"
#include "clientlib/loader/paths.hpp"
#include "clientlib/loader/refusing_functions.hpp"
#include "clientlib/loader/search.hpp"
#include "ipc/nvidia/driver_library.hpp"
#include "util/setting.hpp"

namespace ctxbroker::loader {
namespace {

using Paths = std::vector<std::string>;

struct Library {
  std::string_view soname;
  /// Tells its calls from whatever else the file exports, which the program may define elsewhere.
  bool (*is_call)(std::string_view symbol);
  int not_supported;  ///< What a refused call returns.

  /// Whether `file` is a name of this library: the soname with any numbers after ".so", or none.
  /// The driver's parts carry the driver's release there, as in libnvcuvid.so.580.95.05.
  [[nodiscard]] bool has_name(std::string_view file) const {
    const std::string_view stem = soname.substr(0, soname.rfind('.'));
    return file.starts_with(stem) &&
           file.find_first_not_of(".0123456789", stem.size()) == std::string_view::npos;
  }
};

bool is_driver_call(std::string_view symbol) {
  return symbol.size() > 2 && symbol.starts_with("cu") && symbol[2] >= 'A' && symbol[2] <= 'Z';
}

// The codes are CUDA_ERROR_NOT_SUPPORTED, NVML_ERROR_NOT_SUPPORTED, ncclInvalidUsage,
// NV_ENC_ERR_UNSUPPORTED_DEVICE and NV_OF_ERR_UNSUPPORTED_DEVICE.
constexpr Library kDriver{"libcuda.so.1", is_driver_call, 801};
constexpr Library kNvml{"libnvidia-ml.so.1",
                        [](std::string_view symbol) { return symbol.starts_with("nvml"); }, 3};
constexpr Library kNccl{
    "libnccl.so.2",
    [](std::string_view symbol) { return symbol.find("nccl") != std::string_view::npos; }, 5};
constexpr std::array kCodecs{
    Library{"libnvcuvid.so.1", [](std::string_view symbol) { return symbol.starts_with("cuvid"); },
            801},
    Library{"libnvidia-encode.so.1",
            [](std::string_view symbol) { return symbol.starts_with("NvEnc"); }, 2},
    Library{"libnvidia-opticalflow.so.1",
            [](std::string_view symbol) { return symbol.starts_with("NvOF"); }, 2}};

/// The stubs of libnccl.so.2 under another soname. The loader asks nobody about a soname that it
/// has loaded, so these stand in for the preloaded drop-in, and leave "libnccl.so.2" to be asked
/// for by the library whose RPATH says which release of NCCL the program expects.
constexpr std::string_view kNcclStubs = "libctxbroker-nccl.so.0";
bool nccl_was_preloaded = false;

bool is_drop_in(const std::string& path) {
  std::string real(PATH_MAX, '\0');
  return realpath(path.c_str(), real.data()) != nullptr &&
         ipc::is_drop_in_folder(folder_of(real.c_str()));
}

/// A process that has left the drop-ins' folder off its path has a context of its own.
bool gets_driver_drop_in(link_map& requester) {
  const Paths drivers = find_libraries(requester, kDriver.soname);
  return !drivers.empty() && is_drop_in(drivers.front());
}

/// The broker and `ctxbroker doctor` need NVIDIA's libraries, though they run in a job's shell.
bool is_own_program() {
  const std::string path = link_target("/proc/self/exe");
  std::string_view name = file_name_of(path);
  if (constexpr std::string_view kGone = " (deleted)"; name.ends_with(kGone)) {
    name.remove_suffix(kGone.size());
  }
  return name == "ctxbrokerd" || name == "ctxbroker";
}

/// The files that `request` could mean, with the loader's choice first.
Paths files_for(link_map& requester, std::string_view request) {
  if (!has_folder(request)) return find_libraries(requester, request);
  std::string path = expand_origin(requester, request);
  return ElfFile(path).is_library() ? Paths{std::move(path)} : Paths{};
}

/// A refusing function for each call that one of `files` exports, and that is not among `served`.
Functions refusals(const Library& library, const Paths& files,
                   std::vector<std::string_view> served) {
  std::ranges::sort(served);
  Functions functions;
  for (const std::string& path : files) {
    if (is_drop_in(path)) continue;
    const ElfFile file(path);
    for (const unsigned char type : {STT_FUNC, STT_GNU_IFUNC}) {
      for (const std::string_view symbol : file.exports(type)) {
        if (!library.is_call(symbol) || std::ranges::binary_search(served, symbol)) continue;
        functions.emplace(symbol, refusing_function(symbol, library.not_supported));
      }
    }
  }
  return functions;
}

/// `drop_in` with the calls added that only `files` have. Nothing if there are none.
std::optional<std::string> extend(const Library& library, const std::string& drop_in,
                                  const Paths& files) {
  const ElfFile stubs(drop_in);
  const std::vector<std::string_view> served = stubs.exports(STT_FUNC);
  // The wheel's lib<name>.so has no stubs. It asks for the drop-in by its soname.
  if (served.empty()) return std::nullopt;
  const Functions functions = refusals(library, files, served);
  if (functions.empty()) return std::nullopt;
  // The loader will know the generated library by the path that was asked for, which may be the
  // drop-in's. The same spelling here would make that library need only itself.
  const std::string needed =
      std::string(folder_of(drop_in)).append("/./").append(file_name_of(drop_in));
  return generate_library(library.soname, needed, functions);
}

std::optional<std::string> substitute_nccl(link_map& requester, std::string_view request) {
  if (ipc::is_drop_in_folder(folder_of(request))) {
    nccl_was_preloaded = true;
    return own_file(kNcclStubs);
  }
  if (!nccl_was_preloaded && !gets_driver_drop_in(requester)) return std::nullopt;
  const Paths files = files_for(requester, request);
  // A missing file stays missing. Only the loader knows what its other variables stand for.
  if (files.empty() && request != kNccl.soname &&
      expand_origin(requester, request).find('$') == std::string::npos) {
    return std::nullopt;
  }
  return extend(kNccl, own_file(kNcclStubs), files).value_or(own_file(kNcclStubs));
}

std::optional<std::string> substitute_driver_part(const Library& library, link_map& requester,
                                                  std::string_view request) {
  const Paths meant = files_for(requester, request);
  if (meant.empty() || !is_drop_in(meant.front())) return std::nullopt;
  Paths files = find_libraries(requester, library.soname);
  const std::string_view chosen = util::setting("CTXBROKER_LIBCUDA");
  if (&library == &kDriver && !chosen.empty()) files.emplace_back(chosen);
  return extend(library, meant.front(), files);
}

std::optional<std::string> substitute_codec(const Library& codec, link_map& requester,
                                            std::string_view request) {
  // What NVIDIA's driver loads for itself stays as it is.
  if (kDriver.has_name(file_name_of(requester.l_name)) || !gets_driver_drop_in(requester)) {
    return std::nullopt;
  }
  const Functions functions = refusals(codec, files_for(requester, request), {});
  if (functions.empty()) return std::nullopt;
  return generate_library(codec.soname, kDriver.soname, functions);
}

/// auditwheel names the copy that it puts in a wheel as in libnccl-0123abcd.so.2.27.5.
bool is_bundled_nccl(std::string_view file) {
  constexpr std::string_view kStart = "libnccl-";
  constexpr std::size_t kHashEnd = kStart.size() + 8;
  return file.starts_with(kStart) &&
         file.find_first_not_of("0123456789abcdef", kStart.size()) == kHashEnd &&
         file.substr(kHashEnd).starts_with(".so");
}

const Library* library_called(std::string_view file) {
  if (is_bundled_nccl(file)) return &kNccl;
  for (const Library* library : {&kDriver, &kNvml, &kNccl}) {
    if (library->has_name(file)) return library;
  }
  for (const Library& codec : kCodecs) {
    if (codec.has_name(file)) return &codec;
  }
  return nullptr;
}

}  // namespace

std::optional<std::string> substitute(link_map& requester, std::string_view request) {
  if (request == kNcclStubs) nccl_was_preloaded = true;
  const Library* const library = library_called(file_name_of(request));
  if (library == nullptr || is_own_program()) return std::nullopt;
  // A generated library names the drop-in that it extends by its path.
  if (ipc::is_generated_library(requester.l_name) && has_folder(request)) return std::nullopt;
  if (library == &kNccl) return substitute_nccl(requester, request);
  if (library == &kDriver || library == &kNvml) {
    return substitute_driver_part(*library, requester, request);
  }
  return substitute_codec(*library, requester, request);
}

}  // namespace ctxbroker::loader
