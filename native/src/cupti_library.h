// libcupti, found at run time: the tracer is linked against nothing of NVIDIA's.
#pragma once

#include <cupti.h>

#include <string>

namespace gpulab {

#define GPULAB_CUPTI_FUNCTIONS(X)           \
  X(cuptiActivityDisable)                   \
  X(cuptiActivityEnable)                    \
  X(cuptiActivityEnableAndDump)             \
  X(cuptiActivityFlushAll)                  \
  X(cuptiActivityGetNextRecord)             \
  X(cuptiActivityGetNumDroppedRecords)      \
  X(cuptiActivityRegisterCallbacks)         \
  X(cuptiActivityRegisterTimestampCallback) \
  X(cuptiActivitySetAttribute)              \
  X(cuptiEnableCallback)                    \
  X(cuptiEnableDomain)                      \
  X(cuptiFinalize)                          \
  X(cuptiGetCallbackName)                   \
  X(cuptiGetGraphNodeId)                    \
  X(cuptiGetResultString)                   \
  X(cuptiGetVersion)                        \
  X(cuptiSubscribe)                         \
  X(cuptiUnsubscribe)

// Values of cuptiGetVersion.
constexpr uint32_t kCupti12_0 = 18;
constexpr uint32_t kCupti12_4 = 22;
constexpr uint32_t kCupti12_6 = 24;
constexpr uint32_t kCupti12_9 = 27;
constexpr uint32_t kCupti13_0_0 = 130000;
constexpr uint32_t kCupti13_5 = 130500;
constexpr uint32_t kCupti14_0 = 140000;

struct CuptiLibrary {
  // An empty path asks for the process's own copy, or else the one that matches its CUDA.
  explicit CuptiLibrary(const std::string& chosen_path);

  // Throws unless the result is a success.
  void check(CUptiResult result, const char* action) const;

  // Switched on or off in the middle of a copy, CUPTI 13.0 can leave a slot in its buffer on the
  // GPU unfilled. From then on it reuses no buffer. 12.9 and 13.5 are sound; those between are
  // untried.
  bool leaks_when_switched() const { return version >= kCupti13_0_0 && version < kCupti13_5; }

  std::string path;
  uint32_t version = 0;

#define GPULAB_DECLARE(name) decltype(&::name) name;
  GPULAB_CUPTI_FUNCTIONS(GPULAB_DECLARE)
#undef GPULAB_DECLARE
};

}  // namespace gpulab
