// When timed windows are open.
#pragma once

#include <chrono>

#include "settings.h"

namespace gpulab {

struct Phase {
  bool open;
  std::chrono::nanoseconds left;  // until that changes
};

inline Phase phase_after(std::chrono::nanoseconds elapsed, const Settings& settings) {
  constexpr auto kForever = std::chrono::nanoseconds::max();
  if (elapsed < settings.delay) return {false, settings.delay - elapsed};
  if (!settings.duration.count()) return {true, kForever};
  elapsed -= settings.delay;
  if (settings.every.count()) elapsed %= settings.every;
  if (elapsed < settings.duration) return {true, settings.duration - elapsed};
  return {false, settings.every.count() ? settings.every - elapsed : kForever};
}

}  // namespace gpulab
