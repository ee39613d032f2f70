#include "driver_apis.h"

#include <fnmatch.h>

#include <utility>

namespace gpulab {
namespace {

constexpr const char* kSignsOfAGraph[] = {"cuGraphCreate*", "cuGraphInstantiate*", "cuGraphLaunch*",
                                          "cuStreamBeginCapture*"};

// Runtime calls end in these driver calls and share their correlation IDs. Hooking nothing else
// is what keeps tracing cheap: PyTorch makes a dozen other calls for each launch. Matching by name
// also finds the variants that a CUPTI newer than our headers has.
constexpr std::pair<const char*, SiteKind> kHooks[] = {
    {"cuLaunchKernel*", SiteKind::kLaunch},
    {"cuLaunchCooperativeKernel*", SiteKind::kLaunch},
    {"cuGraphLaunch*", SiteKind::kLaunch},
    {"cuMemcpy*", SiteKind::kCopy},
    {"cuMemset*", SiteKind::kMemset},
    {"cuCtxSynchronize*", SiteKind::kSync},
    {"cuStreamSynchronize*", SiteKind::kSync},
    {"cuEventSynchronize*", SiteKind::kSync},
    // These are rare, and can hold a thread up for milliseconds.
    {"cuMemAlloc*", SiteKind::kMemory},
    {"cuMemFree*", SiteKind::kMemory},
    {"cuMemHostAlloc*", SiteKind::kMemory},
    {"cuMemHost*egister*", SiteKind::kMemory},
    {"cuMemCreate", SiteKind::kMemory},
    {"cuMemMap", SiteKind::kMemory},
    {"cuMemSetAccess", SiteKind::kMemory},
    {"cuMemUnmap", SiteKind::kMemory},
    {"cuMemRelease", SiteKind::kMemory},
    {"cuModuleLoad*", SiteKind::kLoad},
    {"cuLibraryLoad*", SiteKind::kLoad},
    {"cuGraphInstantiate*", SiteKind::kLoad},
    {"cuGraphExecUpdate*", SiteKind::kLoad}};
constexpr uint32_t kCallbackIdsToTry = CUPTI_DRIVER_TRACE_CBID_SIZE + 512;

// A copy can wait for the GPU for long and so keep CUPTI on. It counts only where it must.
bool passes_gate(SiteKind kind, const CuptiLibrary& cupti) {
  if (kind == SiteKind::kCopy || kind == SiteKind::kMemset) return cupti.leaks_when_switched();
  return kind == SiteKind::kLaunch || kind == SiteKind::kLoad;
}

}  // namespace

std::vector<Api> find_apis(const CuptiLibrary& cupti, Capture capture) {
  std::vector<Api> apis(kCallbackIdsToTry);
  for (uint32_t id = 1; id < kCallbackIdsToTry; ++id) {
    const char* name = nullptr;
    if (cupti.cuptiGetCallbackName(CUPTI_CB_DOMAIN_DRIVER_API, id, &name) != CUPTI_SUCCESS || !name)
      continue;
    for (const auto& [pattern, kind] : kHooks) {
      if (fnmatch(pattern, name, 0) == 0) apis[id] = {name, kind};
    }
    for (const char* pattern : kSignsOfAGraph)
      apis[id].uses_graph |= fnmatch(pattern, name, 0) == 0;
    apis[id].passes_gate = passes_gate(apis[id].kind, cupti);
  }
  // Some libraries call these in a loop, so they are hooked only on request.
  if (capture == Capture::kProfilerApi) {
    apis[CUPTI_DRIVER_TRACE_CBID_cuProfilerStart].control = Control::kProfilerStart;
    apis[CUPTI_DRIVER_TRACE_CBID_cuProfilerStop].control = Control::kProfilerStop;
  }
  return apis;
}

}  // namespace gpulab
