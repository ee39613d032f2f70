#include "detacher.h"

#include <pthread.h>
#include <unistd.h>

#include <optional>

#include "hash.h"

namespace gpulab {
namespace {

// Each time, the process grows by about 100 kB.
constexpr int kMostDetachments = 500;

std::optional<CUstream> stream_of(CUpti_CallbackId id, const void* parameters) {
  const auto or_default = [](CUstream stream, CUstream usual) { return stream ? stream : usual; };
  const auto* plain = static_cast<const cuLaunchKernel_params*>(parameters);
  const auto* extended = static_cast<const cuLaunchKernelEx_params*>(parameters);
  const auto* cooperative = static_cast<const cuLaunchCooperativeKernel_params*>(parameters);
  // A program may pass no configuration, and expects an error for that.
  const auto configured = [&] { return extended->config ? extended->config->hStream : nullptr; };
  switch (id) {
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel:
      return or_default(plain->hStream, CU_STREAM_LEGACY);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel_ptsz:
      return or_default(plain->hStream, CU_STREAM_PER_THREAD);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx:
      return or_default(configured(), CU_STREAM_LEGACY);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchKernelEx_ptsz:
      return or_default(configured(), CU_STREAM_PER_THREAD);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel:
      return or_default(cooperative->hStream, CU_STREAM_LEGACY);
    case CUPTI_DRIVER_TRACE_CBID_cuLaunchCooperativeKernel_ptsz:
      return or_default(cooperative->hStream, CU_STREAM_PER_THREAD);
    default:
      return std::nullopt;
  }
}

}  // namespace

Detacher::Detacher(const CuptiLibrary& cupti, bool is_allowed)
    : cupti_(cupti), is_ruled_out_(!is_allowed || cupti.version < kCupti12_6) {}

void Detacher::note_thread(const CUpti_CallbackData& call) {
  const pthread_t self = pthread_self();
  const pthread_t other = in_a_call_.exchange(call.callbackSite == CUPTI_API_ENTER ? self : 0);
  if (other && other != self) has_busy_threads_ = true;
}

void Detacher::note_stream(CUpti_CallbackId id, const CUpti_CallbackData& call) {
  const auto handle = stream_of(id, call.functionParams);
  if (!handle) return rule_out();
  const pthread_t owner = *handle == CU_STREAM_PER_THREAD ? pthread_self() : 0;
  const uint64_t stream = key_of(call.contextUid, reinterpret_cast<uintptr_t>(*handle), owner);
  uint64_t first = only_stream_.load(std::memory_order_relaxed);
  if (!first && only_stream_.compare_exchange_strong(first, stream)) return;
  if (first != stream) rule_out();
}

void Detacher::begin(CUpti_SubscriberHandle subscriber) {
  for (const auto domain : {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API})
    cupti_.check(cupti_.cuptiEnableDomain(1, subscriber, domain), "cuptiEnableDomain");
  if (++detachments_ == kMostDetachments) rule_out();
  is_under_way_ = true;
  cupti_.check(finalise(), "cuptiFinalize");
}

CUptiResult Detacher::finalise() {
  ++threads_inside_;
  const CUptiResult result = is_under_way_ ? cupti_.cuptiFinalize() : CUPTI_SUCCESS;
  is_under_way_ = false;
  --threads_inside_;
  return result;
}

void Detacher::await_the_last_thread() const {
  while (threads_inside_) usleep(100);
}

}  // namespace gpulab
