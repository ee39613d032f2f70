// Our own NVTX tool. It needs no CUPTI, so the baseline pass can time steps at almost no cost.
#pragma once

#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

namespace gpulab {

// Called once by every library in the process that has NVTX compiled in.
bool install_nvtx(NvtxGetExportTableFunc_t get_export_table);

}  // namespace gpulab
