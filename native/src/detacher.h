// Whether CUPTI may be finalised under a running program, and the doing of it.
//
// Once used, CUPTI slows every CUDA call until it is finalised. Two things make that unsafe:
// - A graph that it has traced faults at its next replay.
// - Finalising, and attaching again, hold up the program's launches until the GPU is idle. That
//   never comes if a kernel waits for one that is yet to be launched, as those of NCCL may. It
//   takes a second stream, or another process.
#pragma once

#include <atomic>

#include "cupti_library.h"

namespace gpulab {

class Detacher {
 public:
  Detacher(const CuptiLibrary& cupti, bool is_allowed);

  // What these find holds for the life of the process.
  void rule_out() { is_ruled_out_ = true; }
  void note_launch(CUpti_CallbackId id, const CUpti_CallbackData& call) {
    if (!is_ruled_out_.load(std::memory_order_relaxed)) note_stream(id, call);
  }
  bool is_safe() const { return !is_ruled_out_ && only_stream_; }

  // Both are for the end of an API call. One thread begins, and every thread whose call ends
  // meanwhile must join in. One that does not can give its later calls the same correlation ID.
  void begin(CUpti_SubscriberHandle subscriber);
  void join() {
    if (is_under_way_) finalise();
  }

  // CUPTI must not be attached again before this has returned.
  void await_the_last_thread() const;

 private:
  void note_stream(CUpti_CallbackId id, const CUpti_CallbackData& call);
  CUptiResult finalise();

  const CuptiLibrary& cupti_;
  std::atomic<bool> is_ruled_out_;
  std::atomic<uint64_t> only_stream_{0};
  std::atomic<bool> is_under_way_{false};
  std::atomic<int> threads_inside_{0};
};

}  // namespace gpulab
