// Whether CUPTI may be finalised under a running program, and the doing of it.
//
// Once used, CUPTI slows every CUDA call until it is finalised. These rule that out:
// - A CUPTI older than 12.6. Once finalised and attached again, it can crash a later graph.
// - A graph. Once traced, it faults at its next replay.
// - Kernels on a second stream. Finalising and attaching hold up all launches until the GPU is
//   idle, which never comes if a kernel waits for one that is yet to be launched.
// - Threads that launch or wait at the same time. Those that take turns, as autograd's does, are
//   safe, and so are those that only poll or pin memory.
#pragma once

#include <pthread.h>

#include <atomic>

#include "cupti_library.h"

namespace gpulab {

class Detacher {
 public:
  Detacher(const CuptiLibrary& cupti, bool is_allowed);

  // What these find holds for the life of the process.
  void rule_out() { is_ruled_out_ = true; }
  void note_call(CUpti_CallbackId id, const CUpti_CallbackData& call, bool is_launch) {
    if (has_busy_threads_) return;
    note_thread(call);
    if (!is_ruled_out_ && is_launch && call.callbackSite == CUPTI_API_ENTER) note_stream(id, call);
  }
  bool has_busy_threads() const { return has_busy_threads_; }
  bool is_safe() const { return !is_ruled_out_ && !has_busy_threads_ && only_stream_; }

  // Both are for the end of an API call. One thread begins, and every thread whose call ends
  // meanwhile must join in. One that does not can give its later calls the same correlation ID.
  void begin(CUpti_SubscriberHandle subscriber);
  void join() {
    if (is_under_way_) finalise();
  }

  // CUPTI must not be attached again before this has returned.
  void await_the_last_thread() const;

 private:
  void note_thread(const CUpti_CallbackData& call);
  void note_stream(CUpti_CallbackId id, const CUpti_CallbackData& call);
  CUptiResult finalise();

  const CuptiLibrary& cupti_;
  std::atomic<bool> is_ruled_out_;
  std::atomic<bool> has_busy_threads_{false};
  std::atomic<uint64_t> only_stream_{0};
  std::atomic<pthread_t> in_a_call_{};
  std::atomic<bool> is_under_way_{false};
  std::atomic<int> threads_inside_{0};
  int detachments_ = 0;
};

}  // namespace gpulab
