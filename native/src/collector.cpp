#include "collector.h"

#include <stdexcept>
#include <utility>

#include "contexts.h"
#include "guest.h"
#include "probes.h"

namespace gpulab {
namespace {

// CUPTI's buffer callbacks take no argument of ours.
std::atomic<Collector*> the_collector{nullptr};

// Kernels come first. The other way round, CUPTI 13.0 leaks far more often when it is switched on.
constexpr CUpti_ActivityKind kWorkKinds[] = {
    CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET};
// With this kind on, and buffers flushed now and then, CUPTI 13.0 and 13.1 make the GPU fault in
// the first launch of some graphs, such as XLA's. So it is on only in a process that has used
// several GPUs and no graph.
constexpr CUpti_ActivityKind kPeerCopies = CUPTI_ACTIVITY_KIND_MEMCPY2;

// How long to wait, at each try, for a moment with no launch under way.
constexpr std::chrono::milliseconds kPatience{50};

// CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER, which older headers lack.
constexpr auto kPerThreadBuffers = static_cast<CUpti_ActivityAttribute>(9);

// CUPTI_CB_DOMAIN_STATE, its ID for a fatal error and CUpti_StateData, which older headers lack.
constexpr auto kStateDomain = static_cast<CUpti_CallbackDomain>(6);
constexpr CUpti_CallbackId kFatalError = 1;
struct Notification {
  CUptiResult result;
  const char* message;
};

std::unique_ptr<StackSource> stack_source(Stacks stacks) {
  if (stacks == Stacks::kPython) return python_stacks();
  if (stacks == Stacks::kNative) return native_stacks();
  return std::make_unique<NoStacks>("switched off");
}

}  // namespace

void report_problem(Recorder& recorder, const std::string& problem) {
  diagnose(problem);
  recorder.fact("problem", problem);
}

Collector::Collector(const Settings& settings, Recorder& recorder, Window& window)
    : capture_(settings.capture),
      attaches_at_start_(settings.attaches_at_start()),
      recorder_(recorder),
      window_(window),
      cupti_(settings.cupti_path),
      disabling_(when_to_disable(cupti_.version, attaches_at_start_)),
      origins_(stack_source(settings.stacks)),
      activity_(cupti_, recorder, window, correlations_, origins_),
      // Windows that the program opens come too often for it to pay.
      detacher_(cupti_, settings.detach && capture_ == Capture::kTimed && !attaches_at_start_) {
  recorder.fact("cupti_path", cupti_.path);
  recorder.fact("cupti_version", std::to_string(cupti_.version));
  recorder.fact("stacks", origins_.name());
  if (cupti_.version == kCupti13_0_0 && capture_ == Capture::kTimed) {
    throw std::runtime_error(cupti_.path + " is CUPTI 13.0.0, which can hang a program when a " +
                             "window ends; install nvidia-cuda-cupti 13.0.85 or newer");
  }
  the_collector = this;
}

// Up to 13.0.0, switching kernel records off deadlocks with a thread that is loading a kernel, as
// any launch may. CUDA 12 also holds up all launches until the GPU is idle, which is safe only
// where attaching late is.
Collector::Disabling Collector::when_to_disable(uint32_t version, bool attaches_at_start) {
  if (version > kCupti13_0_0) return Disabling::kBetweenLaunches;
  return version < kCupti13_0_0 && !attaches_at_start ? Disabling::kAfterAWait
                                                      : Disabling::kImpossible;
}

void Collector::forget() { the_collector = nullptr; }

// A CUPTI that has failed has finalised itself, and must not be called again.
std::unique_lock<std::mutex> Collector::hold() {
  std::unique_lock lock(mutex_);
  if (has_failed_) state_ = State::kStopped;
  return lock;
}

template <typename Change>
void Collector::stop_on_failure(Change change) {
  try {
    change();
  } catch (const std::exception& error) {
    report_problem(recorder_, error.what());
    stop();
  }
}

void Collector::start() {
  const auto held = hold();
  stop_on_failure([&] {
    if (state_ == State::kDetached && capture_ == Capture::kProfilerApi) subscribe();
    if (window_.serial()) switch_on();
  });
  if (state_ != State::kDetached || !attaches_at_start_) return;
  // This leaves CUPTI free for another profiler.
  if (!cupti_.cuptiSubscribe(&subscriber_, callback, nullptr)) cupti_.cuptiUnsubscribe(subscriber_);
}

// If CUPTI attaches just as a context is completed, that context's first kernel crashes in it. The
// wait comes before the mutex, which start() takes inside cuInit.
std::unique_lock<std::mutex> Collector::hold_to_attach() {
  if (state_ == State::kDetached) await_primary_contexts();
  return hold();
}

bool Collector::trace() {
  const auto held = hold_to_attach();
  const bool attaches = state_ == State::kDetached;
  stop_on_failure([&] { switch_on(); });
  return attaches;
}

// Switching on can take a while, and what other threads launch meanwhile must not be in the window.
void Collector::open_window() {
  const auto held = hold_to_attach();
  stop_on_failure([&] { switch_on(); });
  window_.open();
}

void Collector::switch_on() {
  disable_wanted_ = detach_wanted_ = false;
  if (state_ == State::kDetached) subscribe();
  if (state_ == State::kListening) enable_activity();
}

bool Collector::collect() {
  const auto held = hold();
  if (state_ == State::kStopped) activity_.read_returned();
  if (state_ != State::kTracing) return false;
  const auto finished = window_.finished();
  if (!cuda_has_started_) return !finished && !window_.serial();
  // A call that began in the window may get its buffer after the window has closed.
  if (finished && std::exchange(awaited_, *finished) != *finished) activity_.mark();
  flush(0);
  if (has_failed_) return false;
  trace_peer_copies(activity_.has_several_gpus() && !has_graphs_);
  const bool is_drained = finished && finished == window_.finished() && activity_.drained();
  disable_wanted_ = is_drained && disabling_ == Disabling::kAfterAWait;
  if (is_drained && disabling_ == Disabling::kBetweenLaunches) try_to_disable(kPatience);
  return !is_drained && !window_.serial();
}

void Collector::finish() {
  const auto held = hold();
  if (state_ == State::kTracing) flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  activity_.read_returned();
  activity_.stop_reading();
  stop();
}

void Collector::flush(uint32_t flags) {
  // While CUDA starts, CUPTI 12 writes a device's record even into a buffer that it has returned.
  if (!cuda_has_started_) return;
  // Devices are announced as CUDA starts, so a later window must ask. A call shows that it has.
  if (window_.had_calls() && !std::exchange(asked_for_devices_, true))
    cupti_.cuptiActivityEnableAndDump(CUPTI_ACTIVITY_KIND_DEVICE);
  // A flush before CUPTI has asked for any buffer can hang.
  if (activity_.has_lent()) cupti_.cuptiActivityFlushAll(flags);
  activity_.read_returned();
  activity_.count_dropped();
}

// Subscribing comes first: it is the call that fails if another profiler is in the process.
void Collector::subscribe() {
  detacher_.await_the_last_thread();
  cupti_.check(cupti_.cuptiSubscribe(&subscriber_, callback, nullptr), "cuptiSubscribe");
  state_ = State::kListening;
  if (apis_.empty()) {
    apis_ = find_apis(cupti_, capture_);
  } else {
    correlations_.start_over();
    gate_.start_over();
  }
  // The hooks stay on between windows. Switching them off and on under busy threads made CUPTI 13.0
  // give all of a thread's later calls the same correlation ID.
  hooked_since_ns_ = kNever;
  for (uint32_t id = 0; id < apis_.size(); ++id) {
    if (!apis_[id].is_hooked()) continue;
    const auto result = cupti_.cuptiEnableCallback(1, subscriber_, CUPTI_CB_DOMAIN_DRIVER_API, id);
    // A CUPTI that is newer than the driver names calls that it cannot hook.
    if (result != CUPTI_ERROR_INVALID_PARAMETER || id == CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel)
      cupti_.check(result, "cuptiEnableCallback");
  }
  hooked_since_ns_ = now_ns();
  // Without these, a graph's kernels have only the stack of its launch.
  for (const auto id :
       {CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED, CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED})
    cupti_.cuptiEnableCallback(1, subscriber_, CUPTI_CB_DOMAIN_RESOURCE, id);
  cupti_.cuptiEnableCallback(1, subscriber_, kStateDomain, kFatalError);  // an old one refuses
  // Its own clock is another one under WSL, and can jump.
  cupti_.cuptiActivityRegisterTimestampCallback([]() -> uint64_t { return now_ns(); });
  if (cupti_.version >= kCupti12_4) {
    // A flush can free a thread's own buffer while that thread is launching, which crashes the
    // program inside CUPTI 13.0. So all threads share one, though CUDA 13 has them apart by
    // default.
    uint8_t off = 0;
    size_t size = sizeof off;
    cupti_.cuptiActivitySetAttribute(kPerThreadBuffers, &size, &off);
  }
  cupti_.check(cupti_.cuptiActivityRegisterCallbacks(buffer_requested, buffer_completed),
               "cuptiActivityRegisterCallbacks");
}

void Collector::enable_activity() {
  // The window opens even if no gap comes.
  std::unique_lock<LaunchGate> no_launches;
  if (cupti_.leaks_when_switched()) no_launches = {gate_, kPatience};
  state_ = State::kTracing;
  cupti_.cuptiActivityEnable(CUPTI_ACTIVITY_KIND_DEVICE);  // only names are lost without it
  for (const CUpti_ActivityKind kind : kWorkKinds)
    cupti_.check(cupti_.cuptiActivityEnable(kind), "cuptiActivityEnable");
}

void Collector::disable_activity() {
  for (const CUpti_ActivityKind kind : kWorkKinds) cupti_.cuptiActivityDisable(kind);
  trace_peer_copies(false);
  state_ = State::kListening;
}

void Collector::try_to_disable(std::chrono::milliseconds patience) {
  const std::unique_lock no_launches(gate_, patience);
  if (!no_launches || !window_.seal(awaited_)) return;
  disable_activity();
  disable_wanted_ = false;
  detach_wanted_ = true;
}

void Collector::trace_peer_copies(bool on) {
  if (traces_peer_copies_.exchange(on) == on) return;
  // on_graph() may have come between the caller's look at has_graphs_ and the line above.
  if (on && !has_graphs_) {
    cupti_.cuptiActivityEnable(kPeerCopies);
  } else {
    cupti_.cuptiActivityDisable(kPeerCopies);
  }
}

// Before the call runs. Nearly every process gets past this without a lock.
inline void Collector::on_graph() {
  has_graphs_ = true;
  detacher_.rule_out();
  if (!traces_peer_copies_) return;
  const std::lock_guard lock(mutex_);
  trace_peer_copies(false);
}

void Collector::stop() {
  if (state_ == State::kTracing && disabling_ == Disabling::kBetweenLaunches) disable_activity();
  if (state_ == State::kListening) cupti_.cuptiUnsubscribe(subscriber_);
  state_ = State::kStopped;
  disable_wanted_ = detach_wanted_ = false;
}

// Where threads take turns, none is about to launch while this one returns from a wait.
void Collector::disable_if_wanted() {
  if (!disable_wanted_.load(std::memory_order_relaxed) || detacher_.has_busy_threads()) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock && disable_wanted_ && !has_failed_) try_to_disable(std::chrono::milliseconds(0));
}

// CUPTI may only be finalised as an API call returns. The end of a wait is the safest such place:
// the program is not capturing a graph there, and has just let the GPU catch up.
void Collector::detach_if_wanted() {
  if (!detach_wanted_.load(std::memory_order_relaxed) || !detacher_.is_safe()) return;
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !detach_wanted_.exchange(false) || has_failed_) return;
  flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  // A launch that attaching held up shows only in its records.
  if (activity_.has_seen_a_graph() || activity_.has_several_gpus()) detacher_.rule_out();
  if (!detacher_.is_safe()) return;  // another thread may also have come during the flush
  stop_on_failure([&] {
    detacher_.begin(subscriber_);
    state_ = State::kDetached;
  });
}

inline void Collector::record(const Api& api, const CUpti_CallbackData& call) {
  uint64_t& start = *call.correlationData;
  const int64_t hooked_since = hooked_since_ns_.load(std::memory_order_acquire);
  const bool starts_work = api.kind != SiteKind::kSync;
  if (call.callbackSite == CUPTI_API_ENTER) {
    const bool admitted = hooked_since != kNever &&
                          window_.admit(correlations_.advance(call.correlationId), starts_work);
    start = admitted ? now_ns() : 0;
    return;
  }
  // Of a call that began before it was hooked, `start` holds anything.
  const int64_t began = start, ended = began >= hooked_since ? now_ns() : 0;
  const bool admitted = began >= hooked_since && began <= ended;
  const bool succeeded = *static_cast<const CUresult*>(call.functionReturnValue) == CUDA_SUCCESS;
  if (succeeded && !cuda_has_started_) cuda_has_started_ = true;
  if (admitted && starts_work) window_.leave();
  if (!succeeded) return;
  if (admitted) {
    // The stack is read on the way out, when the GPU already has its work.
    const Span span{began, ended, correlations_.widen(call.correlationId)};
    if (api.kind == SiteKind::kLaunch) probe_launch(span.correlation, api.name.c_str());
    recorder_.call(span, api.kind, api.name, origins_.of_this_call());
  }
  if (api.kind != SiteKind::kSync) return;
  disable_if_wanted();
  detach_if_wanted();
}

inline void Collector::on_driver_call(CUpti_CallbackId id, const CUpti_CallbackData& call) {
  const Api& api = apis_[id];
  const bool has_ended = call.callbackSite == CUPTI_API_EXIT;
  if (api.uses_graph) on_graph();
  // A full trace has no end of a window, at which CUPTI would be switched off or detached.
  if (capture_ != Capture::kAll) {
    if (api.passes_gate) has_ended ? gate_.leave() : gate_.enter();
    if (api.kind == SiteKind::kLaunch || api.kind == SiteKind::kSync)
      detacher_.note_call(id, call, api.kind == SiteKind::kLaunch);
  }
  if (api.kind != SiteKind::kNone) record(api, call);
  if (api.control != Control::kNone && has_ended) on_control(api.control);
}

// Instantiating a graph clones its nodes, and the kernels' records name the clones.
void Collector::on_graph_node(const CUpti_GraphData& graph, bool is_clone) {
  detacher_.rule_out();  // the capture may have begun before CUPTI was attached
  uint64_t node = 0, original = 0;
  if (cupti_.cuptiGetGraphNodeId(graph.node, &node) != CUPTI_SUCCESS) return;
  if (!is_clone) return origins_.note_graph_node(node);
  if (cupti_.cuptiGetGraphNodeId(graph.originalNode, &original) == CUPTI_SUCCESS)
    origins_.note_clone(node, original);
}

// This may come inside one of our own calls, so it does without the mutex.
void Collector::on_fatal_error(const char* message) {
  if (has_failed_.exchange(true)) return;
  window_.close_for_good();
  recorder_.fact("failed_ns", std::to_string(now_ns()));
  const std::string detail = message ? std::string(" (") + message + ")" : "";
  report_problem(recorder_, "CUPTI failed" + detail + ", so the trace ends there");
}

void Collector::on_control(Control control) {
  const bool start = control == Control::kProfilerStart;
  if (profiler_started_.exchange(start) == start) return;
  if (start) {
    open_window();
  } else {
    window_.close();
  }
}

void Collector::callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                         const void* data) {
  guarded([&] {
    Collector* self = the_collector;
    if (!self) return;
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API || domain == CUPTI_CB_DOMAIN_RUNTIME_API) {
      const auto& call = *static_cast<const CUpti_CallbackData*>(data);
      const bool has_ended = call.callbackSite == CUPTI_API_EXIT;
      if (domain == CUPTI_CB_DOMAIN_DRIVER_API && id < self->apis_.size())
        self->on_driver_call(id, call);
      if (has_ended) self->detacher_.join();
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE) {
      const void* graph = static_cast<const CUpti_ResourceData*>(data)->resourceDescriptor;
      self->on_graph_node(*static_cast<const CUpti_GraphData*>(graph),
                          id == CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED);
    } else if (domain == kStateDomain && id == kFatalError) {
      self->on_fatal_error(static_cast<const Notification*>(data)->message);
    }
  });
}

void Collector::buffer_requested(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = nullptr;
  *size = *most_records = 0;
  guarded([&] {
    if (Collector* self = the_collector) self->activity_.lend(buffer, size);
  });
}

void Collector::buffer_completed(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled) {
  guarded([&] {
    if (Collector* self = the_collector) self->activity_.take_back(buffer, filled);
  });
}

}  // namespace gpulab
