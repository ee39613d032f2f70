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
  has_launches_ = false;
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

bool Window::extend(uint64_t correlation, bool starts_work) {
  const std::lock_guard lock(mutex_);
  if (!depth_) return false;
  under_way_ += starts_work;
  if (!has_launches_) {
    if (admitted_.size() == kWindowsRemembered) admitted_.pop_front();
    admitted_.push_back({correlation, correlation});
    has_launches_ = true;
  }
  Launches& launches = admitted_.back();
  launches = {std::min(launches.first, correlation), std::max(launches.last, correlation)};
  return true;
}

bool Window::covers(uint64_t correlation) const {
  if (always_open_) return true;
  const std::lock_guard lock(mutex_);
  const auto window = std::partition_point(admitted_.begin(), admitted_.end(),
                                           [&](const Launches& l) { return l.last < correlation; });
  return window != admitted_.end() && window->first <= correlation;
}

bool Window::had_calls() const {
  const std::lock_guard lock(mutex_);
  return has_launches_;
}

std::optional<uint64_t> Window::finished() const {
  const std::lock_guard lock(mutex_);
  return depth_ || under_way_ > 0 ? std::nullopt : std::optional(openings_);
}

}  // namespace gpulab
