// The process's one tracer, and the thread that writes its file.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string_view>

#include "collector.h"
#include "recorder.h"
#include "segments.h"
#include "settings.h"
#include "supervisor.h"
#include "window.h"

namespace gpulab {

// Never destroyed: the program's threads may call in while the process exits.
class Tracer {
 public:
  // Made on first use, again in a forked child. Null if that failed or the tracer has stopped.
  static Tracer* get();

  // Without this call only NVTX ranges are recorded, and CUPTI is not even loaded.
  void start_cuda();

  // The result is never zero.
  uint64_t begin_range(std::string_view domain, std::string_view name);
  void end_range(uint64_t range);

 private:
  using Clock = std::chrono::steady_clock;

  explicit Tracer(Settings settings);

  static Tracer* create();
  static void after_fork_in_child();
  static void at_exit();

  void open_window();
  void keep_window(bool open);
  std::chrono::nanoseconds follow_schedule();
  void follow_file();
  void follow_request();
  void write_until_exit();
  void write_batch(bool may_rotate);
  void run_writer();
  void wake_writer();

  const Settings settings_;
  const int64_t started_ns_;
  const Clock::time_point started_ = Clock::now();
  const std::string request_path_;
  bool on_request_ = false;  // the writer's own
  Segments segments_;
  Recorder recorder_;
  Window window_;
  Supervisor supervisor_;
  std::atomic<Collector*> collector_{nullptr};
  std::atomic<bool> cuda_started_{false};
  std::atomic<bool> stopped_{false};
  std::atomic<uint64_t> ranges_{0};

  std::mutex mutex_;  // guards the two flags below and calls nothing
  std::condition_variable changed_;
  bool woken_ = false;
  bool exiting_ = false;
};

}  // namespace gpulab
