// What CUDA and NVTX look up in the library. Its only other symbols are those of sampler.cpp.

#include "guest.h"
#include "nvtx.h"
#include "tracer.h"

// The CUDA driver calls this inside cuInit when CUDA_INJECTION64_PATH names the library. It
// reports success whatever happened: the program must run on.
GPULAB_EXPORT int InitializeInjection() {
  gpulab::guarded([] {
    if (gpulab::Tracer* tracer = gpulab::Tracer::get()) tracer->start_cuda();
  });
  return 1;
}

// NVTX calls this on first use when NVTX_INJECTION64_PATH names the library.
GPULAB_EXPORT int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_export_table) {
  bool installed = false;
  gpulab::guarded([&] { installed = gpulab::install_nvtx(get_export_table); });
  return installed;
}
