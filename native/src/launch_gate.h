// Keeps launches, and the loading of kernels, out for the moment in which CUPTI is switched off.
//
// A thread that is inside a launch at that moment may never get a kernel record again. CUPTI 12.8,
// 13.0 and 13.5 all do that to a context that was created while they were on. With a CUPTI that
// leaks_when_switched(), copies and memsets count as launches, and the gate serves switching on
// too.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <utility>

namespace gpulab {

class LaunchGate {
 public:
  void enter() {
    if (std::exchange(entered_in_, attachment_) == attachment_) return;
    while (is_wanted_ && threads_ == 0) pause();
    ++threads_;
    while (is_locked()) pause();
  }

  // A launch that began before it was hooked leaves without having entered.
  void leave() {
    if (std::exchange(entered_in_, 0) == attachment_) --threads_;
  }

  // One that was under way as CUPTI was finalised never leaves.
  void start_over() {
    ++attachment_;
    threads_ = 0;
  }

  // Others may enter for as long as one thread is inside. That one may need room in the GPU's
  // queue, and the GPU their launches.
  bool try_lock_for(std::chrono::milliseconds patience) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    is_wanted_ = true;
    while (!try_lock() && std::chrono::steady_clock::now() < deadline) pause();
    is_wanted_ = false;
    return is_locked();
  }
  void unlock() { threads_ -= kLocked; }

 private:
  static constexpr int kLocked = -(1 << 30);

  static void pause() { usleep(20); }
  bool try_lock() {
    int none = 0;
    return threads_.compare_exchange_strong(none, kLocked);
  }
  bool is_locked() const { return threads_ < kLocked / 2; }

  static inline thread_local int entered_in_ = 0;
  std::atomic<bool> is_wanted_{false};
  std::atomic<int> attachment_{1};
  std::atomic<int> threads_{0};  // inside or waiting, with kLocked added while it is locked
};

}  // namespace gpulab
