// The part of CUDA's driver API that launches a kernel, on top of the tracer tests' stand-in GPU.
// It is compiled against NVIDIA's cuda.h, so the signatures are the real ones.
#include <cuda.h>

#include <cstdint>
#include <string>

extern "C" void standin_init();
extern "C" void standin_launch(const char* name, uint64_t gpu_ns);

namespace {
int the_context;
CUcontext current;
std::string loaded_ptx;
}  // namespace

CUresult cuInit(unsigned) { return standin_init(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxSynchronize() { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = reinterpret_cast<CUcontext>(&the_context);
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (current != reinterpret_cast<CUcontext>(&the_context)) return CUDA_ERROR_INVALID_CONTEXT;
  loaded_ptx = static_cast<const char*>(image);
  *module = reinterpret_cast<CUmodule>(&loaded_ptx);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const std::string& ptx = *reinterpret_cast<std::string*>(module);
  if (ptx.find(std::string(".entry ") + name) == ptx.npos) return CUDA_ERROR_NOT_FOUND;
  *function = reinterpret_cast<CUfunction>(new std::string(name));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream, void**, void**) {
  standin_launch(reinterpret_cast<std::string*>(function)->c_str(), 1500);
  return CUDA_SUCCESS;
}
