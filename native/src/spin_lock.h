#pragma once

#include <time.h>

#include <atomic>

namespace gpulab {

// For what is held for nanoseconds: a launching thread that slept on a mutex would lose tens of
// microseconds. It sleeps in the end, since the holder may be waiting for this very core.
class SpinLock {
 public:
  void lock() {
    while (__builtin_expect(held_.exchange(true, std::memory_order_acquire), 0)) wait();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  __attribute__((cold)) void wait() const {
    const timespec moment{0, 1000};
    for (int looks = 0; held_.load(std::memory_order_relaxed); ++looks) {
      if (looks > 10'000) nanosleep(&moment, nullptr);
    }
  }

  std::atomic<bool> held_{false};
};

}  // namespace gpulab
