#include "window.h"

#include <algorithm>
#include <utility>

namespace gpulab {
namespace {

// Far more windows than can have work in flight at once.
constexpr size_t kWindowsRemembered = 1 << 16;

}  // namespace

Window::Window(Recorder& recorder, bool always_open)
    : recorder_(recorder), always_open_(always_open) {
  if (always_open) open();
}

void Window::open() {
  const std::lock_guard lock(mutex_);
  if (!may_open_ || depth_++) return;
  has_launches_ = is_sealed_ = false;
  if (!admitted_.empty()) floor_ = std::max(floor_, admitted_.back().last + 1);
  serial_ = openings_++ % UINT16_MAX + 1;
  recorder_.moment(Moment::kOpened);
}

void Window::close() {
  const std::lock_guard lock(mutex_);
  if (depth_ == 0 || --depth_) return;
  serial_ = 0;
  recorder_.moment(Moment::kClosed);
}

void Window::close_for_good() {
  const std::lock_guard lock(mutex_);
  may_open_ = false;
  serial_ = 0;
  if (std::exchange(depth_, 0)) recorder_.moment(Moment::kClosed);
}

// Threads come here out of the order of their numbers. Yet a window's range must hold exactly the
// calls that it admitted, or a kernel would be kept without its launch.
bool Window::decide(uint64_t correlation, bool starts_work) {
  const std::lock_guard lock(mutex_);
  if (depth_ && correlation >= floor_) {
    if (!std::exchange(has_launches_, true)) {
      if (admitted_.size() == kWindowsRemembered) admitted_.pop_front();
      admitted_.push_back({correlation, correlation});
    }
    Launches& launches = admitted_.back();
    launches = {std::min(launches.first, correlation), std::max(launches.last, correlation)};
  } else if (is_sealed_ || !is_admitted(correlation)) {
    floor_ = std::max(floor_, correlation + 1);
    return false;
  } else {
    ++latecomers_;
  }
  under_way_ += starts_work;
  return true;
}

bool Window::covers(uint64_t correlation) const {
  if (always_open_) return true;
  const std::lock_guard lock(mutex_);
  return is_admitted(correlation);
}

bool Window::is_admitted(uint64_t correlation) const {
  if (admitted_.empty() || admitted_.back().last < correlation) return false;
  const auto window = std::partition_point(admitted_.begin(), admitted_.end(),
                                           [&](const Launches& l) { return l.last < correlation; });
  return window->first <= correlation;
}

bool Window::had_calls() const {
  const std::lock_guard lock(mutex_);
  return has_launches_;
}

std::optional<uint64_t> Window::finished() const {
  const std::lock_guard lock(mutex_);
  return depth_ || under_way_ > 0 ? std::nullopt : std::optional(openings_ + latecomers_);
}

bool Window::seal(uint64_t finished) {
  const std::lock_guard lock(mutex_);
  is_sealed_ = finished == openings_ + latecomers_;
  return is_sealed_;
}

}  // namespace gpulab
