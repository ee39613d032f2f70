#include "driver.h"

#include <dlfcn.h>
#include <nvtx3/nvToolsExt.h>
#include <unistd.h>

#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

namespace {

void make(const Call& call) {
  if (const auto observer = standin_observer.load()) observer(call);
}

// CUPTI's kernel names outlive the launch.
const char* kept(const char* name) {
  static auto& names = *new std::set<std::string>;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  return names.insert(name).first->c_str();
}

}  // namespace

extern "C" {
std::atomic<void (*)(const Call&)> standin_observer{nullptr};

std::atomic<bool> standin_is_starting, standin_is_creating_context;

void standin_init() {
  const char* path = getenv("CUDA_INJECTION64_PATH");
  if (!path) return;
  void* tool = dlopen(path, RTLD_NOW);
  if (!tool) return;  // as the real driver does
  standin_is_starting = true;
  if (reinterpret_cast<int (*)()>(dlsym(tool, "InitializeInjection"))() != 1) abort();
  if (const char* time = getenv("STANDIN_STARTING_US")) usleep(atoi(time));
  standin_is_starting = false;
}

void standin_create_context() {
  standin_is_creating_context = true;
  usleep(900'000);
  standin_is_creating_context = false;
}

// Of two GPUs, the second is the one that gets a context.
CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned*, int*) {
  while (standin_is_starting || (gpu == 1 && standin_is_creating_context)) usleep(1000);
  return gpu < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

void standin_launch(const char* name, uint64_t gpu_ns) {
  make({CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kept(name),
        1, gpu_ns});
}

void standin_launch_on(int stream, int context, bool is_extended) {
  Call call{CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, "aside"};
  if (is_extended) call.id = CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx;
  call.stream = stream;
  call.context = context;
  make(call);
}

void standin_begin_capture() { make({CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2}); }

void standin_failed_launch() {
  Call call{CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel};
  call.result = CUDA_ERROR_INVALID_VALUE;
  make(call);
}

void standin_graph(const char* name, int kernels) {
  make({CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kept(name),
        kernels});
}

void standin_copy(int kind, int from, int to, uint64_t bytes) {
  make({CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync,
        CUPTI_ACTIVITY_KIND_MEMCPY,
        "",
        1,
        1000,
        bytes,
        {uint8_t(kind), uint8_t(from), uint8_t(to)}});
}

void standin_slow_copy() {
  make({CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync, CUPTI_ACTIVITY_KIND_MEMCPY, "held up"});
}

void standin_slow_memset() {
  make({CUPTI_DRIVER_TRACE_CBID_cuMemsetD8_v2, CUPTI_ACTIVITY_KIND_MEMSET, "held up"});
}

void standin_memset(uint64_t bytes) {
  make({CUPTI_DRIVER_TRACE_CBID_cuMemsetD8_v2, CUPTI_ACTIVITY_KIND_MEMSET, "", 1, 1000, bytes});
}

void standin_capture(int place) {
  make({CUPTI_DRIVER_TRACE_CBID_cuGraphAddKernelNode, CUPTI_ACTIVITY_KIND_INVALID, "", place});
}

void standin_free(uint64_t ns) {
  make({CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2, CUPTI_ACTIVITY_KIND_INVALID, "", 1, ns});
}

void standin_load() {
  make({CUPTI_DRIVER_TRACE_CBID_cuModuleLoadData, CUPTI_ACTIVITY_KIND_INVALID, "held up"});
}

void standin_sync() { make({CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize}); }

void standin_poll(uint64_t ns) {
  make({CUPTI_DRIVER_TRACE_CBID_cuEventQuery, CUPTI_ACTIVITY_KIND_INVALID, "", 1, ns});
}

void standin_profiler(int on) {
  make({on ? CUPTI_DRIVER_TRACE_CBID_cuProfilerStart : CUPTI_DRIVER_TRACE_CBID_cuProfilerStop});
}

int standin_push(const char* name) { return nvtxRangePushA(name); }
int standin_pop() { return nvtxRangePop(); }
}
