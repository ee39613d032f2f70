#include "cupti_library.h"

#include <dlfcn.h>
#include <link.h>

#include <climits>
#include <cstdlib>
#include <stdexcept>
#include <vector>

namespace gpulab {
namespace {

using Paths = std::vector<std::string>;

constexpr int kFirstCuda13Driver = 580;

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

// The libraries already in the process whose file name starts with `prefix`.
Paths loaded(const std::string& prefix) {
  Paths all, matching;
  dl_iterate_phdr(
      [](dl_phdr_info* module, size_t, void* paths) {
        static_cast<Paths*>(paths)->push_back(module->dlpi_name);
        return 0;
      },
      &all);
  for (const std::string& path : all) {
    if (path.compare(path.rfind('/') + 1, prefix.size(), prefix) == 0) matching.push_back(path);
  }
  return matching;
}

// Read from the name of the driver's file, since no CUDA call is allowed inside cuInit.
bool driver_is_before_cuda13() {
  for (const std::string& link : loaded("libcuda.so")) {
    char file[PATH_MAX];
    if (!realpath(link.c_str(), file)) continue;
    const std::string name = file;
    const size_t suffix = name.rfind(".so.");
    const int release = suffix == name.npos ? 0 : atoi(&name[suffix + 4]);
    if (release >= 100) return release < kFirstCuda13Driver;
  }
  return false;
}

Paths sonames_by_preference() {
  if (driver_is_before_cuda13()) return {"libcupti.so.12"};
  if (loaded("libcudart.so.13").empty() && !loaded("libcudart.so.12").empty())
    return {"libcupti.so.12", "libcupti.so.13"};
  return {"libcupti.so.13", "libcupti.so.12"};
}

Paths folders_to_search() {
  Paths folders;
  for (const std::string& runtime : loaded("libcudart.so")) {
    folders.push_back(folder_of(runtime) + "/");
    folders.push_back(folder_of(runtime) + "/../../cuda_cupti/lib/");  // CUDA 12's wheels
  }
  folders.push_back("");  // the loader's own search
  const char* home = getenv("CUDA_HOME");
  for (const std::string toolkit : {home ? home : "/usr/local/cuda", "/usr/local/cuda"}) {
    folders.push_back(toolkit + "/lib64/");
    folders.push_back(toolkit + "/extras/CUPTI/lib64/");
  }
  Dl_info self;
  if (dladdr(reinterpret_cast<void*>(&folders_to_search), &self))
    folders.push_back(folder_of(self.dli_fname) + "/");
  return folders;
}

// A second copy would collide with one that the process has, so those come first.
Paths candidates() {
  const Paths sonames = sonames_by_preference(), folders = folders_to_search();
  Paths paths;
  for (const std::string& soname : sonames) {
    for (const std::string& path : loaded(soname)) paths.push_back(path);
  }
  for (const std::string& soname : sonames) {
    for (const std::string& folder : folders) paths.push_back(folder + soname);
  }
  return paths;
}

void* open_cupti(const std::string& chosen_path) {
  for (const std::string& path : chosen_path.empty() ? candidates() : Paths{chosen_path}) {
    if (void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  throw std::runtime_error("cannot load libcupti (" + std::string(dlerror()) +
                           "); install nvidia-cuda-cupti or set GPULAB_CUPTI to the library");
}

}  // namespace

CuptiLibrary::CuptiLibrary(const std::string& chosen_path) {
  void* library = open_cupti(chosen_path);
  link_map* module = nullptr;
  if (dlinfo(library, RTLD_DI_LINKMAP, &module) == 0) path = module->l_name;

#define GPULAB_RESOLVE(name)                                      \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (!name) throw std::runtime_error(path + " has no " #name "; set GPULAB_CUPTI to a libcupti");
  GPULAB_CUPTI_FUNCTIONS(GPULAB_RESOLVE)
#undef GPULAB_RESOLVE

  check(cuptiGetVersion(&version), "cuptiGetVersion");
  if (version < kCupti12_0 || version >= kCupti14_0) {
    throw std::runtime_error(path + " is CUPTI version " + std::to_string(version) +
                             "; set GPULAB_CUPTI to the libcupti of CUDA 12 or 13");
  }
}

void CuptiLibrary::check(CUptiResult result, const char* action) const {
  if (result == CUPTI_SUCCESS) return;
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED) {
    throw std::runtime_error(
        "another profiler (Nsight, torch.profiler, JAX's) already uses CUPTI in this process; "
        "run one at a time");
  }
  const char* name = nullptr;
  cuptiGetResultString(result, &name);
  throw std::runtime_error(std::string(action) + " failed with " + (name ? name : "an error") +
                           " (" + std::to_string(result) + ") in " + path +
                           "; check that this CUPTI suits the driver");
}

}  // namespace gpulab
