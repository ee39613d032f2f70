// Which of the driver's calls the tracer hooks, and what each of them means.
#pragma once

#include <string>
#include <vector>

#include "cupti_library.h"
#include "format.h"
#include "settings.h"

namespace gpulab {

enum class Control { kNone, kProfilerStart, kProfilerStop };

struct Api {
  std::string name;
  SiteKind kind = SiteKind::kNone;
  Control control = Control::kNone;
  bool uses_graph = false;
  bool passes_gate = false;  // see LaunchGate

  bool is_hooked() const {
    return kind != SiteKind::kNone || control != Control::kNone || uses_graph;
  }
};

// By callback ID.
std::vector<Api> find_apis(const CuptiLibrary& cupti, Capture capture);

}  // namespace gpulab
