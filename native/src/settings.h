// The tracer's environment variables, validated in one place. See docs/reference/tracer.md.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace gpulab {

enum class Stacks { kPython, kNative, kNone };
enum class Attach { kAuto, kStart, kLate };
enum class Capture { kAll, kProfilerApi, kNvtxRange, kTimed, kFile };

struct Settings {
  std::string folder;
  std::string run;  // begins the files' names
  std::string cupti_path;
  Stacks stacks = Stacks::kPython;
  Capture capture = Capture::kAll;
  std::string capture_range;
  std::string capture_file;
  std::string control_folder;  // empty: nobody supervises this process
  int64_t steps = 0;           // zero: they are not counted
  std::chrono::nanoseconds delay{0};
  std::chrono::nanoseconds duration{0};  // zero: until the program ends
  std::chrono::nanoseconds every{0};     // zero: a single window
  Attach attach = Attach::kAuto;
  bool detach = true;
  int64_t max_disk_bytes = 0;  // zero: no cap

  // Throws with the variable's name and the accepted forms.
  static Settings from_environment();

  const char* capture_name() const;

  // To be asked as CUDA starts. A forked rank may be given its variables only just before that.
  bool attaches_at_start() const;
};

}  // namespace gpulab
