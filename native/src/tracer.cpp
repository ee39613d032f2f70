#include "tracer.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <new>
#include <thread>
#include <utility>

#include "guest.h"
#include "request.h"
#include "schedule.h"

namespace gpulab {
namespace {

using namespace std::chrono_literals;

// A record is on disk two ticks after its buffer's work ends: one retires the buffer, one reads it.
constexpr std::chrono::nanoseconds kTick = 200ms;
constexpr std::chrono::nanoseconds kTickWhileDraining = 20ms;
constexpr auto kLongestWaitAtExit = 10s;
constexpr auto kLongestDrain = 5s;
// A launch that attaching has held up gets a record but no callback. It must not fall in a window.
constexpr auto kSettling = 20ms;

// A range's handle carries what its end must know, so the tracer keeps no table of open ranges.
constexpr int kWindowShift = 46;
constexpr uint64_t kRangeNumber = (uint64_t{1} << kWindowShift) - 1;
constexpr uint64_t kHoldsWindowOpen = uint64_t{1} << 62;
constexpr uint64_t kIsStep = uint64_t{1} << 63;

std::atomic<Tracer*> the_tracer{nullptr};
std::atomic<bool> creation_failed{false};
std::mutex creation_mutex;

std::string file_stem(const Settings& settings, int64_t started_ns) {
  return (settings.run.empty() ? "" : settings.run + "@") + host_name() + "-" +
         std::to_string(getpid()) + "-" + std::to_string(started_ns);
}

}  // namespace

Tracer* Tracer::get() {
  Tracer* tracer = the_tracer;
  if (!tracer && !creation_failed) tracer = create();
  return tracer && !tracer->stopped_ ? tracer : nullptr;
}

Tracer* Tracer::create() {
  const std::lock_guard lock(creation_mutex);
  if (the_tracer || creation_failed) return the_tracer;
  try {
    // Read once, so that a child forked in another working directory shares its parent's folder.
    static const Settings& settings = *new Settings(Settings::from_environment());
    std::unique_ptr<Tracer> tracer(new Tracer(settings));
    [[maybe_unused]] static const int registered =
        pthread_atfork(nullptr, nullptr, after_fork_in_child) | atexit(at_exit);
    const SignalsBlocked so_that_the_writer_takes_none;
    std::thread(&Tracer::run_writer, tracer.get()).detach();
    the_tracer = tracer.release();
  } catch (const std::exception& error) {
    creation_failed = true;
    diagnose(error.what());
  }
  return the_tracer;
}

// The child has the parent's memory, with locks in any state, but none of its threads.
void Tracer::after_fork_in_child() {
  the_tracer = nullptr;
  new (&creation_mutex) std::mutex;
  Collector::forget();
  forget_thread_id();
}

void Tracer::at_exit() {
  guarded([] {
    Tracer* self = the_tracer;
    if (!self) return;
    std::unique_lock lock(self->mutex_);
    if (std::exchange(self->exiting_, true)) return;
    self->changed_.notify_all();
    if (!self->changed_.wait_for(lock, kLongestWaitAtExit, [&] { return self->stopped_.load(); }))
      diagnose("the last records could not be written in time; the trace ends early");
  });
}

Tracer::Tracer(Settings settings)
    : settings_(std::move(settings)),
      started_ns_(now_ns()),
      request_path_(settings_.folder + "/request-" + host_name()),
      segments_(settings_.folder, file_stem(settings_, started_ns_), settings_.max_disk_bytes),
      recorder_([this] { wake_writer(); }),
      window_(recorder_, settings_.capture == Capture::kAll),
      supervisor_(settings_.control_folder, settings_.steps) {
  recorder_.fact("host", host_name());
  recorder_.fact("pid", std::to_string(getpid()));
  recorder_.fact("started_ns", std::to_string(started_ns_));
  recorder_.fact("program", program_invocation_short_name);
  recorder_.fact("capture", settings_.capture_name());
  if (const char* rank = getenv("RANK")) recorder_.fact("rank", rank);
  if (settings_.capture == Capture::kNvtxRange)
    recorder_.fact("capture_range", settings_.capture_range);
  if (settings_.capture == Capture::kTimed) follow_schedule();
  if (settings_.capture == Capture::kFile) follow_file();
}

void Tracer::start_cuda() {
  if (cuda_started_.exchange(true)) return;
  try {
    collector_ = new Collector(settings_, recorder_, window_);
  } catch (const std::exception& error) {
    return report_problem(recorder_, error.what());
  }
  collector_.load()->start();
  // Handlers run in reverse order, and ours must run while CUPTI is still whole.
  atexit(at_exit);
}

void Tracer::open_window() {
  if (Collector* collector = collector_) return collector->open_window();
  window_.open();
  if (Collector* collector = collector_) collector->trace();  // CUDA has started meanwhile
}

uint64_t Tracer::begin_range(std::string_view domain, std::string_view name) {
  uint64_t range = ++ranges_ & kRangeNumber;
  if (settings_.capture == Capture::kNvtxRange && name == settings_.capture_range) {
    range |= kHoldsWindowOpen;
    open_window();
  }
  if (supervisor_.begin_step(name)) range |= kIsStep;
  const uint64_t window = window_.serial();
  if (window) recorder_.range_begin(range & kRangeNumber, domain, name);
  return range | window << kWindowShift;
}

void Tracer::end_range(uint64_t range) {
  // A range that outlasts its window stays unfinished: part of its work was not captured.
  const auto window = static_cast<uint16_t>(range >> kWindowShift);
  if (window && window == window_.serial()) recorder_.range_end(range & kRangeNumber);
  if (range & kHoldsWindowOpen) window_.close();
  if (range & kIsStep) supervisor_.end_step();
}

void Tracer::keep_window(bool open) {
  if (open) {
    Collector* collector = collector_;
    if (collector && collector->trace()) std::this_thread::sleep_for(kSettling);
    if (!window_.serial()) window_.open();
  } else if (window_.serial()) {
    window_.close();
  }
}

// Returns the time until the next change.
std::chrono::nanoseconds Tracer::follow_schedule() {
  const Phase phase = phase_after(Clock::now() - started_, settings_);
  keep_window(phase.open);
  return phase.left;
}

void Tracer::follow_file() { keep_window(access(settings_.capture_file.c_str(), F_OK) == 0); }

// What is recorded on request is a trace of its own, whole and apart from the schedule's samples.
void Tracer::follow_request() {
  if (is_requested(request_path_) == on_request_) return;
  on_request_ = !on_request_;
  keep_window(false);
  Collector* collector = collector_;
  const auto deadline = Clock::now() + kLongestDrain;
  while (collector && collector->collect() && Clock::now() < deadline)
    std::this_thread::sleep_for(kTickWhileDraining);
  recorder_.moment(Moment::kExited);
  segments_.append(recorder_.take(true).encode());

  const int64_t now = now_ns();
  recorder_.start_over();
  recorder_.fact("started_ns", std::to_string(now));
  recorder_.fact("capture", on_request_ ? "request" : settings_.capture_name());
  if (on_request_) keep_window(true);
  segments_.start_over(file_stem(settings_, now) + (on_request_ ? "-requested" : ""));
}

void Tracer::write_until_exit() {
  for (bool exiting = false; !exiting;) {
    auto pause = kTick;
    if (settings_.capture == Capture::kTimed) {
      follow_request();
      if (!on_request_) pause = std::min(pause, follow_schedule());
    }
    if (settings_.capture == Capture::kFile) follow_file();
    supervisor_.tell_progress();
    if (supervisor_.is_ending()) recorder_.moment(Moment::kExited);
    Collector* collector = collector_;
    if (collector && collector->collect() && settings_.capture == Capture::kTimed)
      pause = std::min(pause, kTickWhileDraining);
    write_batch(true);

    if (is_last_thread()) break;
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, pause, [&] { return woken_ || exiting_; });
    woken_ = false;
    exiting = exiting_;
  }
  write_batch(true);  // leaves the whole queue to the final flush
  if (Collector* collector = collector_) collector->finish();
  recorder_.moment(Moment::kExited);
  write_batch(false);
}

void Tracer::write_batch(bool may_rotate) {
  const bool rotate = may_rotate && (segments_.should_rotate() || recorder_.needs_new_segment());
  const Batch batch = recorder_.take(rotate);
  if (!segments_.append(batch.encode())) recorder_.lose(Loss::kDiskCap, batch.events);
  if (rotate) segments_.rotate();
}

void Tracer::run_writer() {
  pthread_setname_np(pthread_self(), "gpulab-writer");
  guarded([&] { write_until_exit(); });
  guarded([&] {
    // If the disk failed, the program should pay as little as it can for tracing.
    if (Collector* collector = collector_) collector->finish();
  });
  const std::lock_guard lock(mutex_);
  stopped_ = true;
  changed_.notify_all();
}

void Tracer::wake_writer() {
  const std::lock_guard lock(mutex_);
  woken_ = true;
  changed_.notify_all();
}

}  // namespace gpulab
