#include "activity.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "probes.h"

namespace gpulab {
namespace {

// Later versions of these records only add fields at the end, so one binary reads CUDA 12 and 13.
using KernelRecord = CUpti_ActivityKernel9;
using CopyRecord = CUpti_ActivityMemcpy5;
using PeerCopyRecord = CUpti_ActivityMemcpyPtoP4;
using MemsetRecord = CUpti_ActivityMemset4;
using DeviceRecord = CUpti_ActivityDevice4;

// CUPTI returns a buffer only when all the work in it has finished, and a killed process loses
// what was not returned. Each buffer costs the launching thread some 30 microseconds, though. So a
// buffer is sized to hold about kGpuTimePerBuffer of the work that was seen last.
constexpr double kGpuTimePerBuffer = 200e6;
constexpr size_t kSmallestBuffer = 1 << 10;
constexpr size_t kFirstBuffer = 4 << 10;
constexpr size_t kLargestBuffer = 512 << 10;
constexpr size_t kBudget = 24 << 20;
// Fresh memory would cost the launching thread a page fault for every twenty kernels.
constexpr size_t kMostSpares = 8;
constexpr size_t kWorthWakingFor = 6;

const char* text(const char* maybe) { return maybe ? maybe : ""; }

// As nvidia-smi -L spells it.
std::string uuid_of(const DeviceRecord& device) {
  const CUuuid uuid = device.isMigEnabled ? device.migUuid : device.uuid;
  std::string out = device.isMigEnabled ? "MIG" : "GPU";
  for (int at = 0; at < 16; ++at) {
    if (at == 0 || at == 4 || at == 6 || at == 8 || at == 10) out += '-';
    for (const int shift : {4, 0}) out += "0123456789abcdef"[uuid.bytes[at] >> shift & 15];
  }
  return out;
}

}  // namespace

Activity::Activity(const CuptiLibrary& cupti, Recorder& recorder, const Window& window,
                   const Correlations& correlations, const Origins& origins)
    : cupti_(cupti),
      recorder_(recorder),
      window_(window),
      correlations_(correlations),
      origins_(origins),
      next_size_(kFirstBuffer) {}

void Activity::lend(uint8_t** buffer, size_t* size) {
  const std::lock_guard lock(mutex_);
  // Every launching thread holds a buffer, so they shrink as the budget runs out.
  const size_t left = kBudget - std::min(kBudget, lent_bytes_);
  const size_t wanted = std::max(kSmallestBuffer, std::min<size_t>(next_size_, left / 8)) & ~7;
  // Refused a buffer, CUPTI drops records and counts them; before 12.9 it may crash instead.
  if (wanted > left && cupti_.version >= kCupti12_9) return;
  if (wanted == kLargestBuffer && !spares_.empty()) {
    *buffer = spares_.back();
    spares_.pop_back();
  } else {
    *buffer = static_cast<uint8_t*>(malloc(wanted));
  }
  if (!*buffer) return;
  *size = wanted;
  loans_[*buffer] = {wanted, marks_};
  lent_bytes_ += wanted;
  has_lent_ = true;
}

// CUPTI may hold up the program's launches while it waits here, so reading is left to the writer.
void Activity::take_back(uint8_t* buffer, size_t filled) {
  std::unique_lock lock(mutex_);
  if (!loans_.count(buffer)) return;  // lent by another profiler before we attached
  if (!is_reading_) {
    lock.unlock();
    return recycle(buffer);
  }
  returned_.emplace_back(buffer, filled);
  if (returned_.size() == kWorthWakingFor) recorder_.wake_writer();
}

void Activity::read_returned() {
  std::unique_lock lock(mutex_);
  const auto returned = std::exchange(returned_, {});
  lock.unlock();
  for (const auto& [buffer, filled] : returned) {
    int64_t gpu_time = 0;
    CUpti_Activity* record = nullptr;
    CUptiResult result = CUPTI_SUCCESS;
    while (filled && !(result = cupti_.cuptiActivityGetNextRecord(buffer, filled, &record)))
      gpu_time += read(*record);
    // An incomplete record hides the rest of its buffer.
    if (result == CUPTI_ERROR_INVALID_KIND) recorder_.lose(Loss::kUnfinished, 1);
    if (gpu_time > 0) resize_for(filled, gpu_time);
    recycle(buffer);
  }
}

// Growth is gradual, so that a few quick kernels at start-up prove nothing.
void Activity::resize_for(size_t filled, int64_t gpu_time) {
  const double fitting = filled * kGpuTimePerBuffer / gpu_time;
  const double grown = std::max(next_size_.load(), filled * 4);
  next_size_ = std::clamp<double>(std::min(fitting, grown), kSmallestBuffer, kLargestBuffer);
}

void Activity::recycle(uint8_t* buffer) {
  const std::lock_guard lock(mutex_);
  const size_t size = loans_.extract(buffer).mapped().size;
  lent_bytes_ -= size;
  if (size == kLargestBuffer && spares_.size() < kMostSpares) return spares_.push_back(buffer);
  free(buffer);
}

void Activity::count_dropped() {
  size_t dropped = 0;
  if (cupti_.cuptiActivityGetNumDroppedRecords(nullptr, 0, &dropped) == CUPTI_SUCCESS)
    recorder_.lose(Loss::kCuptiDropped, dropped);
}

void Activity::mark() {
  const std::lock_guard lock(mutex_);
  ++marks_;
}

bool Activity::drained() {
  const std::lock_guard lock(mutex_);
  return std::none_of(loans_.begin(), loans_.end(),
                      [&](const auto& loan) { return loan.second.marks_before < marks_; });
}

template <typename Record, typename Keep>
int64_t Activity::read_work(const CUpti_Activity& record, Keep keep) {
  const auto& work = reinterpret_cast<const Record&>(record);
  const Span span{static_cast<int64_t>(work.start), static_cast<int64_t>(work.end),
                  correlations_.widen(work.correlationId)};
  const bool finished = span.start > 0 && span.end >= span.start;
  if (!first_gpu_) first_gpu_ = uint32_t{work.deviceId};
  has_seen_a_graph_ |= work.graphNodeId != 0;
  has_several_gpus_ |= *first_gpu_ != work.deviceId;
  if (window_.covers(span.correlation)) {
    if (finished) keep(work, span, Stream{work.deviceId, work.streamId});
    if (!finished) recorder_.lose(Loss::kUnfinished, 1);
  }
  return finished ? span.end - span.start : 0;
}

int64_t Activity::read(const CUpti_Activity& record) {
  const auto keep_kernel = [&](const KernelRecord& k, const Span& span, Stream stream) {
    probe_kernel(span.correlation, text(k.name), span.start, span.end - span.start, stream.device,
                 stream.id);
    recorder_.kernel(span,
                     {text(k.name),
                      stream,
                      {k.gridX, k.gridY, k.gridZ},
                      {k.blockX, k.blockY, k.blockZ},
                      k.registersPerThread,
                      k.staticSharedMemory + k.dynamicSharedMemory,
                      k.graphNodeId != 0},
                     origins_.of_graph_node(k.graphNodeId));
  };
  const auto keep_copy = [&](const auto& copy, const Span& span, Stream stream) {
    recorder_.copy(span, {stream, copy.bytes, copy.copyKind, copy.srcKind, copy.dstKind});
  };
  const auto keep_memset = [&](const MemsetRecord& set, const Span& span, Stream stream) {
    recorder_.memset(span, stream, set.bytes);
  };

  switch (record.kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
      return read_work<KernelRecord>(record, keep_kernel);
    case CUPTI_ACTIVITY_KIND_MEMCPY:
      return read_work<CopyRecord>(record, keep_copy);
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
      return read_work<PeerCopyRecord>(record, keep_copy);
    case CUPTI_ACTIVITY_KIND_MEMSET:
      return read_work<MemsetRecord>(record, keep_memset);
    case CUPTI_ACTIVITY_KIND_DEVICE: {
      const auto& device = reinterpret_cast<const DeviceRecord&>(record);
      if (device.isCudaVisible) {
        recorder_.device({device.id, text(device.name), uuid_of(device), device.globalMemorySize,
                          device.numMultiprocessors, device.computeCapabilityMajor,
                          device.computeCapabilityMinor});
      }
      return 0;
    }
    default:
      return 0;
  }
}

}  // namespace gpulab
