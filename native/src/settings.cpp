#include "settings.h"

#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <climits>
#include <cstdlib>
#include <map>
#include <stdexcept>

namespace gpulab {
namespace {

using Units = std::map<std::string, double>;

std::string variable(const char* name) {
  const char* value = getenv(name);
  const std::string text = value ? value : "";
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return "";
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string lowered(std::string text) {
  for (char& c : text) c = static_cast<char>(tolower(static_cast<unsigned char>(c)));
  return text;
}

[[noreturn]] void refuse(const char* name, const std::string& advice) {
  throw std::invalid_argument(std::string(name) + "=" + variable(name) + ": " + advice +
                              "; tracing is off");
}

// Not strtod: the program may have chosen a locale with a decimal comma.
int64_t quantity(const char* name, const Units& units, const char* advice) {
  const std::string text = lowered(variable(name));
  if (text.empty()) return 0;
  const std::string number = text.substr(0, text.find_first_not_of("0123456789."));
  std::string suffix = text.substr(number.size());
  suffix.erase(0, suffix.find_first_not_of(' '));
  const auto unit = units.find(suffix);
  if (unit == units.end() || number.find_first_not_of('.') == std::string::npos ||
      std::count(number.begin(), number.end(), '.') > 1) {
    refuse(name, advice);
  }
  double value = 0, divisor = 1;
  bool in_fraction = false;
  for (const char c : number) {
    if (c == '.') {
      in_fraction = true;
    } else {
      value = value * 10 + (c - '0');
      if (in_fraction) divisor *= 10;
    }
  }
  value = value * unit->second / divisor;
  if (!(value < 1e18)) refuse(name, "too large");
  return static_cast<int64_t>(value);
}

std::chrono::nanoseconds duration_in(const char* name) {
  const Units units{{"", 1e9}, {"ms", 1e6}, {"s", 1e9}, {"m", 6e10}, {"min", 6e10}, {"h", 36e11}};
  return std::chrono::nanoseconds(quantity(name, units, "give a time such as 250ms, 30s or 5m"));
}

int64_t disk_cap_in(const char* name) {
  const Units units{{"", 1},    {"m", 1e6},  {"mb", 1e6},     {"mi", 1 << 20}, {"mib", 1 << 20},
                    {"g", 1e9}, {"gb", 1e9}, {"gi", 1 << 30}, {"gib", 1 << 30}};
  const char* advice = "give a size of at least 1MB, such as 500MB or 2Gi";
  const int64_t bytes = quantity(name, units, advice);
  if (!variable(name).empty() && bytes < 1'000'000) refuse(name, advice);
  return bytes;
}

// The first choice is the default.
template <typename Value>
Value choice_in(const char* name, std::initializer_list<std::pair<const char*, Value>> choices,
                const char* advice) {
  const std::string text = lowered(variable(name));
  for (const auto& [word, value] : choices) {
    if (text.empty() || text == word) return value;
  }
  refuse(name, advice);
}

bool is_one_of_several_ranks() {
  const auto counts = {"WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"};
  return std::any_of(counts.begin(), counts.end(),
                     [](const char* name) { return atoi(variable(name).c_str()) > 1; });
}

// CUDA cannot be asked while it is starting.
bool sees_several_gpus() {
  if (getenv("CUDA_VISIBLE_DEVICES"))
    return variable("CUDA_VISIBLE_DEVICES").find(',') != std::string::npos;
  glob_t devices{};
  const bool several = glob("/dev/nvidia[0-9]*", 0, nullptr, &devices) == 0 && devices.gl_pathc > 1;
  globfree(&devices);
  return several;
}

// The program may change its working directory later.
std::string absolute(const std::string& path) {
  char here[PATH_MAX];
  if (path[0] == '/' || !getcwd(here, sizeof here)) return path;
  return here + ("/" + path);
}

void read_capture(Settings& settings) {
  const char* name = "GPULAB_CAPTURE";
  const std::string nvtx = "nvtx:", file = "file:", capture = lowered(variable(name));
  if (capture == "profiler-api") {
    settings.capture = Capture::kProfilerApi;
  } else if (capture.size() > nvtx.size() && capture.compare(0, nvtx.size(), nvtx) == 0) {
    settings.capture = Capture::kNvtxRange;
    settings.capture_range = variable(name).substr(nvtx.size());
  } else if (capture.size() > file.size() && capture.compare(0, file.size(), file) == 0) {
    settings.capture = Capture::kFile;
    settings.capture_file = absolute(variable(name).substr(file.size()));
  } else if (!capture.empty() && capture != "all" && capture != "request") {
    refuse(name, "choose all, request, profiler-api, nvtx:RANGE or file:PATH");
  }

  settings.delay = duration_in("GPULAB_DELAY");
  settings.duration = duration_in("GPULAB_DURATION");
  settings.every = duration_in("GPULAB_EVERY");
  if (settings.every.count() && (!settings.duration.count() || settings.duration >= settings.every))
    refuse("GPULAB_EVERY", "also set a shorter GPULAB_DURATION");
  // A schedule that never begins leaves only the windows that are asked for.
  if (capture == "request" && !settings.duration.count() && !settings.delay.count())
    settings.delay = std::chrono::nanoseconds::max();
  if (settings.delay.count() || settings.duration.count()) {
    if (settings.capture != Capture::kAll)
      refuse(name, "cannot be combined with GPULAB_DELAY or GPULAB_DURATION");
    settings.capture = Capture::kTimed;
  }
}

}  // namespace

Settings Settings::from_environment() {
  Settings settings;
  const std::string folder = variable("GPULAB_TRACE_DIR");
  settings.folder = absolute(folder.empty() ? "gpulab-trace" : folder);
  settings.run = variable("GPULAB_RUN");
  std::replace(settings.run.begin(), settings.run.end(), '/', '_');
  settings.cupti_path = variable("GPULAB_CUPTI");
  settings.stacks = choice_in<Stacks>(
      "GPULAB_STACKS",
      {{"python", Stacks::kPython}, {"native", Stacks::kNative}, {"none", Stacks::kNone}},
      "choose python, native or none");
  settings.max_disk_bytes = disk_cap_in("GPULAB_MAX_DISK");
  settings.attach = choice_in<Attach>(
      "GPULAB_ATTACH",
      {{"auto", Attach::kAuto}, {"start", Attach::kStart}, {"late", Attach::kLate}},
      "choose auto, start or late");
  settings.detach =
      choice_in<bool>("GPULAB_DETACH", {{"auto", true}, {"never", false}}, "choose auto or never");
  settings.control_folder = variable("GPULAB_CONTROL");
  settings.steps = quantity("GPULAB_STEPS", {{"", 1}}, "give a whole number");
  read_capture(settings);
  // Windows are about GPU work. A run that only times ranges, as a baseline does, keeps them all.
  if (variable("CUDA_INJECTION64_PATH").empty()) settings.capture = Capture::kAll;
  return settings;
}

// Attaching CUPTI holds up all launches until the GPU is idle. That never comes if a kernel waits
// for one that is yet to be launched, as happens between GPUs.
bool Settings::attaches_at_start() const {
  if (attach != Attach::kAuto) return attach == Attach::kStart;
  return is_one_of_several_ranks() || sees_several_gpus();
}

const char* Settings::capture_name() const {
  switch (capture) {
    case Capture::kProfilerApi:
      return "profiler-api";
    case Capture::kNvtxRange:
      return "nvtx";
    case Capture::kFile:
      return "file";
    case Capture::kTimed:
      return every.count() ? "duty-cycle" : "timed";
    default:
      return "all";
  }
}

}  // namespace gpulab
