// A stand-in for libcupti and the GPU under it, built on the real headers.
//
// It keeps the habits of the real one that matter to the tracer: one subscriber, one queue of GPU
// work that takes real time, buffers that come back only when all their work is done, records
// dropped for want of a buffer, and IDs that start over after cuptiFinalize.
//
// STANDIN_FAIL=FUNCTION:CODE makes a function fail. STANDIN_VERSION and STANDIN_FIRST_ID set those.
// Work goes to each of STANDIN_GPUS in turn. The driver is too old to hook STANDIN_UNKNOWN_CALL.
// A forced flush takes STANDIN_FORCED_FLUSH_US, and finalising STANDIN_FINALIZE_US.
// STANDIN_CLOCK is the ID of its own clock. A kernel named "fatal" makes it fail for good, and the
// record of one named "incomplete" cannot be read. One named "untraced" gets no record. One named
// "held up" takes long to launch, and one named "told late" is slow between getting its ID and its
// first callback. CUDA takes STANDIN_STARTING_US to start, and switching off STANDIN_DISABLE_US.
// Switching kernels on takes STANDIN_ENABLE_US.

#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "driver.h"

namespace {

// The newest kernel record of the headers at hand may be longer than the one the tracer knows.
constexpr size_t kRecordSize = sizeof(CUpti_ActivityKernel9) + 16;

const std::map<uint32_t, const char*> kNames = {
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel, "cuLaunchKernel"},
    {CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx, "cuLaunchKernelEx"},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamBeginCapture_v2, "cuStreamBeginCapture_v2"},
    {CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch, "cuGraphLaunch"},
    {CUPTI_DRIVER_TRACE_CBID_cuMemcpyAsync, "cuMemcpyAsync"},
    {CUPTI_DRIVER_TRACE_CBID_cuMemsetD8_v2, "cuMemsetD8_v2"},
    {CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize, "cuStreamSynchronize"},
    {CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2, "cuMemFree_v2"},
    {CUPTI_DRIVER_TRACE_CBID_cuModuleLoadData, "cuModuleLoadData"},
    {CUPTI_DRIVER_TRACE_CBID_cuEventQuery, "cuEventQuery"},
    {CUPTI_DRIVER_TRACE_CBID_cuProfilerStart, "cuProfilerStart"},
    {CUPTI_DRIVER_TRACE_CBID_cuProfilerStop, "cuProfilerStop"}};

uint64_t setting(const char* name, uint64_t otherwise) {
  return getenv(name) ? strtoull(getenv(name), nullptr, 10) : otherwise;
}

CUptiResult planned(const std::string& function) {
  const std::string plan = getenv("STANDIN_FAIL") ? getenv("STANDIN_FAIL") : "";
  if (plan.rfind(function + ":", 0) != 0) return CUPTI_SUCCESS;
  return CUptiResult(atoi(&plan[function.size() + 1]));
}

std::atomic<CUpti_TimestampCallbackFunc> their_clock{nullptr};

uint64_t now() {
  if (const auto clock = their_clock.load()) return clock();
  timespec time;
  clock_gettime(setting("STANDIN_CLOCK", CLOCK_REALTIME), &time);
  return time.tv_sec * 1'000'000'000ULL + time.tv_nsec;
}

// A node's handle is its ID. Instantiating a graph clones its nodes, which then have these.
constexpr uint64_t kClone = uint64_t{1} << 32, kCaptured = uint64_t{2} << 32;

struct Buffer {
  uint8_t* data = nullptr;
  size_t size = 0, used = 0;
  uint64_t done_at = 0;
  bool retired = false;
};

struct State {
  std::mutex mutex;
  CUpti_CallbackFunc callback = nullptr;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  std::set<uint32_t> hooked, hooked_resources;
  std::set<CUpti_ActivityKind> enabled;
  std::set<pid_t> launching, forgotten;  // threads
  std::deque<Buffer> buffers;
  uint32_t next_id = setting("STANDIN_FIRST_ID", 1);
  uint64_t gpu_free_at = 0;
  size_t dropped = 0;
  bool tells_of_failure = false;
  bool hooks_all = false;
  bool has_buffers_per_thread = setting("STANDIN_VERSION", CUPTI_API_VERSION) >= 130000;
  std::map<std::string, long> counts;
};
State& s = *new State;
thread_local bool is_in_a_call = false;

template <typename Record>
Record* allocate(CUpti_ActivityKind kind, uint64_t done_at) {
  if (s.buffers.empty() || s.buffers.back().retired) {
    Buffer fresh;
    size_t most_records;
    s.request(&fresh.data, &fresh.size, &most_records);
    if (!fresh.data) return ++s.dropped, nullptr;
    memset(fresh.data, 0, fresh.size);
    s.buffers.push_back(fresh);
  }
  Buffer& buffer = s.buffers.back();
  auto* record = reinterpret_cast<Record*>(buffer.data + buffer.used);
  buffer.used += kRecordSize;
  buffer.done_at = std::max(buffer.done_at, done_at);
  buffer.retired = buffer.used + kRecordSize > buffer.size;
  record->kind = kind;
  return record;
}

template <typename Record>
Record* queue_work(const Call& call, uint32_t id) {
  const uint64_t start = std::max(now(), s.gpu_free_at);
  s.gpu_free_at = start + call.gpu_ns;
  auto* record = allocate<Record>(call.work, s.gpu_free_at);
  if (!record) return nullptr;
  record->start = start;
  record->end = s.gpu_free_at;
  record->deviceId = id % setting("STANDIN_GPUS", 1);
  record->streamId = 7;
  record->correlationId = id;
  return record;
}

void run(const Call& call, uint32_t id, int place) {
  if (call.work == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    if (auto* kernel = queue_work<CUpti_ActivityKernel9>(call, id)) {
      kernel->name = call.name;
      kernel->gridX = 4, kernel->gridY = 3, kernel->gridZ = 2;
      kernel->blockX = 128, kernel->blockY = kernel->blockZ = 1;
      kernel->registersPerThread = 32;
      kernel->staticSharedMemory = 100, kernel->dynamicSharedMemory = 20;
      kernel->graphNodeId = call.id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch ? kClone + place : 0;
    }
  } else if (call.work == CUPTI_ACTIVITY_KIND_MEMCPY) {
    if (auto* copy = queue_work<CUpti_ActivityMemcpy5>(call, id)) {
      copy->bytes = call.bytes;
      copy->copyKind = call.copy[0], copy->srcKind = call.copy[1], copy->dstKind = call.copy[2];
    }
  } else if (auto* set = queue_work<CUpti_ActivityMemset4>(call, id)) {
    set->bytes = call.bytes;
  }
}

void deliver(bool forced) {
  for (;;) {
    std::unique_lock lock(s.mutex);
    if (s.buffers.empty()) return;
    const Buffer buffer = s.buffers.front();
    const uint64_t time = now();
    if (!forced && (!buffer.retired || buffer.done_at > time)) return;
    s.buffers.pop_front();
    const auto complete = s.complete;
    lock.unlock();
    for (size_t at = 0; at < buffer.used; at += kRecordSize) {
      auto* kernel = reinterpret_cast<CUpti_ActivityKernel9*>(buffer.data + at);
      if (kernel->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && kernel->end > time)
        kernel->start = kernel->end = 0;
    }
    complete(nullptr, 0, buffer.data, buffer.size, buffer.used);
  }
}

void capture(int place) {
  for (const bool is_clone : {false, true}) {
    const auto id =
        is_clone ? CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED : CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED;
    CUpti_GraphData graph{};
    graph.originalNode = reinterpret_cast<CUgraphNode>(kCaptured + place);
    graph.node = is_clone ? reinterpret_cast<CUgraphNode>(kClone + place) : graph.originalNode;
    CUpti_ResourceData data{};
    data.resourceDescriptor = &graph;
    if (s.callback && s.hooked_resources.count(id))
      s.callback(nullptr, CUPTI_CB_DOMAIN_RESOURCE, id, &data);
  }
}

void fail() {
  CUpti_StateData data{};
  data.notification = {CUPTI_ERROR_UNKNOWN, "as planned"};
  if (s.tells_of_failure)
    s.callback(nullptr, CUPTI_CB_DOMAIN_STATE, CUPTI_CBID_STATE_FATAL_ERROR, &data);
  cuptiFinalize();
}

void observe(const Call& call) {
  if (!strcmp(call.name, "fatal")) return fail();
  if (call.id == CUPTI_DRIVER_TRACE_CBID_cuGraphAddKernelNode) return capture(call.count);
  is_in_a_call = true;
  std::unique_lock lock(s.mutex);
  const auto hook = [&] { return s.hooks_all || s.hooked.count(call.id) ? s.callback : nullptr; };
  CUpti_CallbackFunc callback = hook();
  cuLaunchKernel_params parameters{};
  CUlaunchConfig config{};
  const cuLaunchKernelEx_params extended{&config};
  parameters.hStream = config.hStream = reinterpret_cast<CUstream>(call.stream);
  uint64_t scratch = 0xdead;
  CUresult result = call.result;
  CUpti_CallbackData data{};
  data.correlationId = s.next_id++;
  data.correlationData = &scratch;
  data.contextUid = call.context;
  data.functionParams = &parameters;
  if (call.id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx) data.functionParams = &extended;
  lock.unlock();
  if (!strcmp(call.name, "told late")) usleep(900'000);
  if (callback) callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, call.id, &data);
  lock.lock();
  if (!strcmp(call.name, "held up")) {
    s.launching.insert(gettid());
    lock.unlock();
    usleep(900'000);
    lock.lock();
    s.launching.erase(gettid());
  }
  // As the real one does to some graphs.
  if (call.id == CUPTI_DRIVER_TRACE_CBID_cuGraphLaunch &&
      s.enabled.count(CUPTI_ACTIVITY_KIND_MEMCPY2))
    abort();
  const bool is_traced = s.enabled.count(call.work) && strcmp(call.name, "untraced") &&
                         (s.forgotten.empty() || !s.forgotten.count(gettid()));
  for (int i = 0; i < call.count && is_traced; ++i) run(call, data.correlationId, i);
  const uint64_t idle_at = s.gpu_free_at;
  lock.unlock();
  if (call.id == CUPTI_DRIVER_TRACE_CBID_cuMemFree_v2 ||
      call.id == CUPTI_DRIVER_TRACE_CBID_cuEventQuery)
    usleep(call.gpu_ns / 1000);
  for (int64_t left;
       call.id == CUPTI_DRIVER_TRACE_CBID_cuStreamSynchronize && (left = idle_at - now()) > 0;)
    usleep(left / 1000);
  deliver(false);

  lock.lock();
  callback = hook();
  lock.unlock();
  data.callbackSite = CUPTI_API_EXIT;
  data.functionReturnValue = &result;
  if (callback) callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, call.id, &data);
  is_in_a_call = false;
}

}  // namespace

#define ENTER                          \
  const std::lock_guard lock(s.mutex); \
  ++s.counts[__func__];                \
  if (const CUptiResult failure = planned(__func__)) return failure

extern "C" long standin_calls_of(const char* function) {
  const std::lock_guard lock(s.mutex);
  return s.counts[function];
}

extern "C" int standin_traces_peer_copies() {
  const std::lock_guard lock(s.mutex);
  return s.enabled.count(CUPTI_ACTIVITY_KIND_MEMCPY2);
}

extern "C" int standin_is_tracing() {
  const std::lock_guard lock(s.mutex);
  return s.enabled.count(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = setting("STANDIN_VERSION", CUPTI_API_VERSION);
  return planned(__func__);
}

CUptiResult cuptiGetResultString(CUptiResult, const char** text) {
  *text = "CUPTI_ERROR_PLANNED";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain, uint32_t id, const char** name) {
  if (!kNames.count(id)) return CUPTI_ERROR_INVALID_PARAMETER;
  *name = kNames.at(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc callback, void*) {
  ENTER;
  if (s.callback) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  if (standin_is_creating_context) abort();  // the real one crashes later, and only now and then
  s.callback = callback;
  standin_observer = observe;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  ENTER;
  s.callback = nullptr;
  s.hooked.clear();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetGraphNodeId(CUgraphNode node, uint64_t* id) {
  *id = reinterpret_cast<uint64_t>(node);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain,
                                CUpti_CallbackId id) {
  ENTER;
  if (domain == CUPTI_CB_DOMAIN_STATE) return s.tells_of_failure = true, CUPTI_SUCCESS;
  if (domain == CUPTI_CB_DOMAIN_RESOURCE) return s.hooked_resources.insert(id), CUPTI_SUCCESS;
  if (kNames.at(id) == std::string(getenv("STANDIN_UNKNOWN_CALL") ?: ""))
    return CUPTI_ERROR_INVALID_PARAMETER;
  if (!on) abort();  // the real one then confuses the IDs of busy threads
  s.hooked.insert(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain) {
  ENTER;
  if (domain == CUPTI_CB_DOMAIN_DRIVER_API) s.hooks_all = on;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t*, void* value) {
  if (attribute == CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER)
    s.has_buffers_per_thread = *static_cast<uint8_t*>(value);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  ENTER;
  s.request = request;
  s.complete = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  their_clock = clock;
  return CUPTI_SUCCESS;
}

// As torch.profiler does, with no subscription.
extern "C" void standin_start_another_profiler() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  cuptiActivityRegisterCallbacks(
      [](uint8_t** data, size_t* size, size_t*) { *data = new uint8_t[*size = 1 << 16]; },
      [](CUcontext, uint32_t, uint8_t* data, size_t, size_t) { delete[] data; });
}

static void announce_device() {
  if (auto* device = allocate<CUpti_ActivityDevice4>(CUPTI_ACTIVITY_KIND_DEVICE, 0)) {
    device->name = "Stand-in GPU";
    device->isCudaVisible = 1;
    device->numMultiprocessors = 40;
    memset(&device->uuid, 0xab, sizeof device->uuid);
  }
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) usleep(setting("STANDIN_ENABLE_US", 0));
  ENTER;
  s.counts["switched inside a call"] += !s.launching.empty();
  const bool is_new = s.enabled.insert(kind).second;
  if (is_new && kind == CUPTI_ACTIVITY_KIND_DEVICE && standin_is_starting) announce_device();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnableAndDump(CUpti_ActivityKind kind) {
  ENTER;
  s.enabled.insert(kind);
  if (kind == CUPTI_ACTIVITY_KIND_DEVICE) announce_device();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) usleep(setting("STANDIN_DISABLE_US", 0));
  ENTER;
  s.counts["switched inside a call"] += !s.launching.empty();
  s.enabled.erase(kind);
  if (kind != CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) return CUPTI_SUCCESS;
  // The real ones deadlock only if the program is loading a kernel just then.
  if (setting("STANDIN_VERSION", CUPTI_API_VERSION) <= 130000 && !is_in_a_call) abort();
  s.forgotten.insert(s.launching.begin(), s.launching.end());
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flags) {
  {
    ENTER;
    s.counts["flush in main thread"] += gettid() == getpid();
    // The real one crashes only now and then, if a thread is launching.
    if (s.has_buffers_per_thread) abort();
    // The real one may still be writing a device's record.
    if (standin_is_starting) abort();
    // A shared buffer stays open while it has unfinished work.
    if (!s.buffers.empty() && s.buffers.back().done_at <= now()) s.buffers.back().retired = true;
  }
  if (flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED) usleep(setting("STANDIN_FORCED_FLUSH_US", 0));
  deliver(flags & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + kRecordSize : buffer;
  if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  const auto* kernel = reinterpret_cast<CUpti_ActivityKernel9*>(next);
  if (kernel->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && !strcmp(kernel->name, "incomplete"))
    return CUPTI_ERROR_INVALID_KIND;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  ENTER;
  *dropped = s.dropped;
  s.dropped = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiFinalize() {
  usleep(setting("STANDIN_FINALIZE_US", 0));
  deliver(true);
  ENTER;
  s.callback = nullptr;
  s.hooks_all = false;
  s.hooked.clear();
  s.enabled.clear();
  s.next_id = 1;
  return CUPTI_SUCCESS;
}
