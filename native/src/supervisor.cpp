#include "supervisor.h"

#include <fcntl.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace gpulab {
namespace {

thread_local bool in_step = false;

bool take_prefix(std::string_view& text, std::string_view prefix) {
  if (text.size() < prefix.size() || strncasecmp(text.data(), prefix.data(), prefix.size()))
    return false;
  text.remove_prefix(prefix.size());
  return true;
}

// "step", "step 12" or "ProfilerStep#12", as the analysis knows them.
bool is_step(std::string_view name) {
  take_prefix(name, "profiler");
  if (!take_prefix(name, "step")) return false;
  name.remove_prefix(std::min(name.find_first_not_of(" _#:-"), name.size()));
  return name.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace

bool Supervisor::begin_step(std::string_view name) {
  if (folder_.empty() || !is_step(name) || std::exchange(in_step, true)) return false;
  if (++begun_ == 1) mark("began");
  return true;
}

void Supervisor::end_step() {
  in_step = false;
  if (++ended_ == steps_ && access(path_of("counting").c_str(), F_OK) != 0) mark("enough");
}

bool Supervisor::is_ending() const {
  return !folder_.empty() && access((folder_ + "/ending").c_str(), F_OK) == 0;
}

void Supervisor::tell_progress() {
  const int64_t step = begun_;
  if (std::exchange(told_, step) == step) return;
  const std::string path = folder_ + "/progress-of-marks";
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
  if (file < 0) return;
  const std::string total = steps_ ? " of " + std::to_string(steps_) : "";
  dprintf(file, "step %s%s", std::to_string(step).c_str(), total.c_str());
  close(file);
}

std::string Supervisor::path_of(const char* kind) const {
  return folder_ + "/" + kind + "-" + std::to_string(getpid());
}

void Supervisor::mark(const char* kind) const {
  const int file = open(path_of(kind).c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (file >= 0) close(file);
}

}  // namespace gpulab
