// Attaches to CUPTI, records the driver calls that start or await GPU work, and lets go again.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <vector>

#include "activity.h"
#include "correlations.h"
#include "cupti_library.h"
#include "detacher.h"
#include "driver_apis.h"
#include "launch_gate.h"
#include "origins.h"
#include "recorder.h"
#include "settings.h"
#include "window.h"

namespace gpulab {

// Lock order: this class's mutex, the gate, any call into CUPTI, then Activity, Window and
// Recorder.
class Collector {
 public:
  // Loads CUPTI, or throws.
  Collector(const Settings& settings, Recorder& recorder, Window& window);

  // A failure in any of these is reported, and is final.
  void start();        // inside cuInit
  bool trace();        // for a window that the writer opens. True if it had to attach
  void open_window();  // for one that the program opens

  // The writer's regular visit: collects finished work, and switches CUPTI off if no window needs
  // it. True while a closed window's work is still awaited.
  bool collect();

  // Collects all there is, finished or not, and stops for good.
  void finish();

  // The parent's collector means nothing in a forked child.
  static void forget();

 private:
  enum class State { kDetached, kListening, kTracing, kStopped };
  enum class Disabling { kBetweenLaunches, kAfterAWait, kImpossible };

  static constexpr int64_t kNever = INT64_MAX;

  static Disabling when_to_disable(uint32_t version, bool attaches_at_start);
  std::unique_lock<std::mutex> hold();
  std::unique_lock<std::mutex> hold_to_attach();
  template <typename Change>
  void stop_on_failure(Change change);
  void flush(uint32_t flags);
  void switch_on();
  void subscribe();
  void enable_activity();
  void disable_activity();
  void try_to_disable(std::chrono::milliseconds patience);
  void trace_peer_copies(bool on);
  void on_graph();
  void stop();
  void disable_if_wanted();
  void detach_if_wanted();
  void record(const Api& api, const CUpti_CallbackData& call);
  void on_driver_call(CUpti_CallbackId id, const CUpti_CallbackData& call);
  void on_graph_node(const CUpti_GraphData& graph, bool is_clone);
  void on_fatal_error(const char* message);
  void on_control(Control control);

  static void CUPTIAPI callback(void*, CUpti_CallbackDomain, CUpti_CallbackId, const void*);
  static void CUPTIAPI buffer_requested(uint8_t**, size_t*, size_t*);
  static void CUPTIAPI buffer_completed(CUcontext, uint32_t, uint8_t*, size_t, size_t);

  const Capture capture_;
  const bool attaches_at_start_;
  Recorder& recorder_;
  Window& window_;
  const CuptiLibrary cupti_;
  const Disabling disabling_;
  Origins origins_;
  Correlations correlations_;
  Activity activity_;
  Detacher detacher_;
  LaunchGate gate_;
  std::vector<Api> apis_;  // by callback ID

  std::mutex mutex_;
  std::atomic<State> state_{State::kDetached};  // changed under the mutex
  CUpti_SubscriberHandle subscriber_ = nullptr;
  bool asked_for_devices_ = false;
  uint64_t awaited_ = 0;  // an answer of Window::finished()
  std::atomic<int64_t> hooked_since_ns_{kNever};
  std::atomic<bool> cuda_has_started_{false};  // a hooked call has succeeded
  std::atomic<bool> disable_wanted_{false};
  std::atomic<bool> detach_wanted_{false};
  std::atomic<bool> profiler_started_{false};
  std::atomic<bool> has_failed_{false};
  std::atomic<bool> has_graphs_{false};
  std::atomic<bool> traces_peer_copies_{false};  // changed under the mutex
};

// Says on standard error and in the trace why GPU work is missing from it.
void report_problem(Recorder& recorder, const std::string& problem);

}  // namespace gpulab
