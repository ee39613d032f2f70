// The driver's contexts, seen without CUPTI.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

namespace gpulab {

// Returns once no thread is creating a primary context, which is the kind that the CUDA runtime
// uses. Asking for one's state waits for that, and creates none. Not for use inside cuInit.
inline void await_primary_contexts() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (!driver) return;
  const auto get_state = reinterpret_cast<decltype(&cuDevicePrimaryCtxGetState)>(
      dlsym(driver, "cuDevicePrimaryCtxGetState"));
  unsigned flags;
  int is_active;
  for (CUdevice gpu = 0; get_state && get_state(gpu, &flags, &is_active) == CUDA_SUCCESS;) ++gpu;
  dlclose(driver);
}

}  // namespace gpulab
