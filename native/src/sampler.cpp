// Samples every Python thread's stack and state, from a native thread, into a trace file.
//
// It needs nothing of CUDA, so it also runs on a CPU and in a loader's workers. A Python thread
// could not do this: it would run only when the others let go of the GIL.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <map>
#include <random>
#include <thread>
#include <utility>

#include "guest.h"
#include "recorder.h"
#include "sampler_python.h"
#include "sampler_threads.h"
#include "segments.h"

namespace gpulab {
namespace {

// A worker is killed without notice, and loses what it has not written.
constexpr int64_t kWriteEveryNs = 50'000'000;
constexpr int kTriesAtAStack = 3;

class Sampler {
 public:
  Sampler(const char* folder, const char* gate)
      : gate_(gate),
        segments_(folder,
                  host_name() + "-" + std::to_string(getpid()) + "-" + std::to_string(now_ns()) +
                      "-samples",
                  0) {
    recorder_.fact("host", host_name());
    recorder_.fact("pid", std::to_string(getpid()));
    recorder_.fact("program", program_invocation_short_name);
    recorder_.fact("sampler", this_python().name);
    if (const char* rank = getenv("RANK")) recorder_.fact("rank", rank);
  }

  void start() {
    const SignalsBlocked so_that_the_thread_takes_none;
    thread_ = std::thread([this] { guarded([&] { run(); }); });
  }

  void stop() {
    stopping_ = true;
    if (thread_.joinable()) thread_.join();
  }

  const pid_t pid = getpid();
  std::atomic<int> interval_us{0};

 private:
  struct Watched {
    explicit Watched(long id) : os(id) {}
    OsThread os;
    SampledStack stack;
    const char* state = "";
    int64_t seen = 0;
  };

  void run() {
    pthread_setname_np(pthread_self(), "gpulab-sampler");
    while (!stopping_ && access(gate_.c_str(), F_OK)) usleep(interval_us);
    if (stopping_) return;
    std::minstd_rand random(pid);
    for (int64_t before = now_ns(), written = before; !stopping_;) {
      // With jitter, so that it cannot keep time with a loop.
      usleep(interval_us / 2 + random() % interval_us);
      const int64_t now = now_ns();
      sample(now, now - std::exchange(before, now));
      if (now - written < kWriteEveryNs && !recorder_.needs_new_segment()) continue;
      write();
      written = now;
    }
    write();
  }

  void sample(int64_t now, int64_t elapsed) {
    for (const PythonThread& thread : python_.list()) {
      const long id = OsThread::id_of(thread.pthread);
      if (id <= 0) continue;
      Watched& watched = threads_.try_emplace({thread.state, id}, id).first->second;
      watched.seen = now;
      if (watched.os.has_run() && !look_at(thread, watched, now, elapsed)) continue;
      if (watched.stack.empty()) continue;
      recorder_.sample({now, elapsed, id, watched.os.name(), watched.state, thread.holds_gil},
                       watched.stack);
    }
    for (auto each = threads_.begin(); each != threads_.end();)
      each = each->second.seen == now ? std::next(each) : threads_.erase(each);
  }

  bool look_at(const PythonThread& thread, Watched& watched, int64_t now, int64_t elapsed) {
    for (int tries = 0; tries < kTriesAtAStack; ++tries) {
      if (!python_.read_stack(thread, now, watched.stack)) continue;
      if (watched.stack.empty()) return true;
      const ThreadState state = watched.os.state(elapsed);
      watched.state = python_.is_in_gil(state.futex) ? "gil" : state.name;
      return true;
    }
    watched.stack = {};
    return false;
  }

  void write() {
    const bool rotate = recorder_.needs_new_segment();
    segments_.append(recorder_.take(rotate).encode());
    if (rotate) segments_.rotate();
  }

  const std::string gate_;
  PythonThreads python_;
  Recorder recorder_{[] {}};
  Segments segments_;
  std::map<std::pair<Address, long>, Watched> threads_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

// Never freed. In a forked child it is the parent's, whose thread is not there.
Sampler* the_sampler = nullptr;

Sampler* running() { return the_sampler && the_sampler->pid == getpid() ? the_sampler : nullptr; }

}  // namespace
}  // namespace gpulab

// Samples this process into `folder`, from when the file `gate` exists. A later call only changes
// the interval. The caller holds the GIL. Returns null, or why there will be no samples.
GPULAB_EXPORT const char* gpulab_start_sampling(const char* folder, const char* gate,
                                                int interval_us) {
  using namespace gpulab;
  static auto& problem = *new std::string;
  try {
    Sampler* sampler = running() ? running() : new Sampler(folder, gate);
    sampler->interval_us = std::max(100, interval_us);
    if (sampler != the_sampler) sampler->start();
    the_sampler = sampler;
    return nullptr;
  } catch (const std::exception& error) {
    return (problem = error.what()).c_str();
  }
}

// Writes the last samples. It must be called before the interpreter is finalised.
GPULAB_EXPORT void gpulab_stop_sampling() {
  using namespace gpulab;
  guarded([] {
    if (running()) std::exchange(the_sampler, nullptr)->stop();
  });
}
