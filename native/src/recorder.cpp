#include "recorder.h"

#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <utility>

#include "guest.h"
#include "hash.h"

namespace gpulab {
namespace {

// With activity.cpp's budget these keep the tracer under 64 MB; docs/reference/tracer.md has the
// sum.
constexpr size_t kMaxBatchBytes = 4 << 20;
constexpr size_t kMaxIds = 100'000;
constexpr size_t kMaxTextBytes = 16 << 10;

thread_local long cached_thread_id = 0;

long thread_id() {
  if (!cached_thread_id) cached_thread_id = syscall(SYS_gettid);
  return cached_thread_id;
}

std::string thread_name() {
  char name[17] = "";
  prctl(PR_GET_NAME, name);
  return name;
}

}  // namespace

void forget_thread_id() { cached_thread_id = 0; }

void Recorder::call(const Span& span, SiteKind kind, const std::string& api,
                    const StackSource& stacks) {
  const uint64_t key =
      key_of(kSites, thread_id(), reinterpret_cast<uintptr_t>(&api), stacks.fingerprint());
  {
    const std::lock_guard lock(mutex_);
    if (const uint32_t site = ids_.find(key)) {
      if (admit()) calls_.push_back({span, site});
      return;
    }
  }
  call_from_new_site(span, key, kind, api, stacks);
}

__attribute__((cold, noinline)) void Recorder::call_from_new_site(const Span& span, uint64_t key,
                                                                  SiteKind kind,
                                                                  const std::string& api,
                                                                  const StackSource& stacks) {
  const std::vector<Frame> frames = stacks.frames();
  const std::lock_guard lock(mutex_);
  if (admit()) calls_.push_back({span, define_site(key, kind, api, "", frames)});
}

void Recorder::kernel(const Span& span, const KernelShape& s, const StackSource& captured) {
  const uint64_t origin = captured.fingerprint();
  const uint64_t key =
      key_of(kShapes, origin, s.name, s.stream.device, s.stream.id, s.grid[0], s.grid[1], s.grid[2],
             s.block[0], s.block[1], s.block[2], s.registers, s.shared_bytes, s.in_graph);
  std::unique_lock lock(mutex_);
  const auto frames = origin ? frames_if_new(key, captured, lock) : std::vector<Frame>();
  if (!admit()) return;
  uint32_t shape = ids_.find(key);
  if (!shape) {
    batch_.shapes.add(string_id(s.name), s.stream.device, s.stream.id, s.grid[0], s.grid[1],
                      s.grid[2], s.block[0], s.block[1], s.block[2], s.registers, s.shared_bytes,
                      s.in_graph);
    shape = assign(kShapes, key);
    if (origin) batch_.captures.add(shape, stack_id(frames));
  }
  batch_.kernels.add(span.start, span.correlation, span.end - span.start, shape);
}

void Recorder::sample(const Sample& s, const StackSource& stack) {
  const uint64_t key = key_of(kSites, s.thread, s.state, stack.fingerprint());
  std::unique_lock lock(mutex_);
  const std::vector<Frame> frames = frames_if_new(key, stack, lock);
  if (!admit()) return;
  uint32_t site = ids_.find(key);
  if (!site) {
    batch_.sites.add(SiteKind::kSample, s.thread, string_id(s.thread_name), string_id(s.state), 0,
                     stack_id(frames));
    site = assign(kSites, key);
  }
  batch_.samples.add(s.time, s.duration, site, s.holds_gil);
}

std::vector<Frame> Recorder::frames_if_new(uint64_t key, const StackSource& stack,
                                           std::unique_lock<SpinLock>& lock) {
  if (ids_.find(key)) return {};
  lock.unlock();
  std::vector<Frame> frames = stack.frames();
  lock.lock();
  return frames;
}

void Recorder::copy(const Span& span, const Copy& copy) {
  const std::lock_guard lock(mutex_);
  if (!admit()) return;
  batch_.copies.add(span.start, span.correlation, span.end - span.start, copy.stream.device,
                    copy.stream.id, copy.bytes, copy.kind, copy.from, copy.to);
}

void Recorder::memset(const Span& span, Stream stream, uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!admit()) return;
  batch_.memsets.add(span.start, span.correlation, span.end - span.start, stream.device, stream.id,
                     bytes);
}

void Recorder::range_begin(uint64_t range, std::string_view domain, std::string_view name) {
  const uint64_t key = key_of(kSites, thread_id(), domain, name);
  const std::lock_guard lock(mutex_);
  if (!admit()) return;
  uint32_t site = ids_.find(key);
  if (!site) site = define_site(key, SiteKind::kRange, name, domain, {});
  batch_.range_begins.add(now_ns(), range, site);
}

void Recorder::range_end(uint64_t range) {
  const int64_t time = now_ns();
  const std::lock_guard lock(mutex_);
  if (admit()) batch_.range_ends.add(time, range);
}

void Recorder::device(const Device& device) {
  const std::lock_guard lock(mutex_);
  description_stale_ |= devices_.emplace(device.id, device).second;
}

void Recorder::fact(const std::string& key, const std::string& value) {
  const std::lock_guard lock(mutex_);
  facts_[key] = value;
  description_stale_ = true;
}

void Recorder::moment(Moment moment) {
  const std::lock_guard lock(mutex_);
  window_open_ = moment == Moment::kOpened;
  if (moment == Moment::kExited || admit()) batch_.timeline.add(now_ns(), moment);
}

void Recorder::lose(Loss reason, int64_t count) {
  const std::lock_guard lock(mutex_);
  losses_[static_cast<size_t>(reason)] += count;
  description_stale_ |= count > 0;
}

bool Recorder::needs_new_segment() {
  const std::lock_guard lock(mutex_);
  return ids_.size() > kMaxIds / 2;
}

Batch Recorder::take(bool ends_segment) {
  std::unique_lock lock(mutex_);
  if (std::exchange(description_stale_, false)) describe_process();
  if (batch_.events || batch_.size()) batch_.timeline.add(now_ns(), Moment::kAlive);
  Batch taken = std::exchange(batch_, {});
  calls_.swap(taken_calls_);
  writer_woken_ = false;
  records_taken_ += taken.events;
  if (ends_segment) {
    facts_["segment"] = std::to_string(++segment_);
    facts_["records_before"] = std::to_string(records_taken_);
    ids_ = {};
    last_id_ = {};
    description_stale_ = true;
    batch_.timeline.add(now_ns(), window_open_ ? Moment::kOpened : Moment::kAlive);
  }
  lock.unlock();

  for (const auto& [span, site] : taken_calls_)
    taken.calls.add(span.start, span.correlation, span.end - span.start, site);
  taken_calls_.clear();
  return taken;
}

void Recorder::start_over() {
  const std::lock_guard lock(mutex_);
  facts_.erase("segment");
  facts_.erase("records_before");
  segment_ = records_taken_ = 0;
  losses_ = {};
}

// Measuring the batch touches a dozen cache lines, too many for every event.
inline bool Recorder::admit() {
  if (batch_.events % 64 == 0 && !admit_after_measuring()) return false;
  ++batch_.events;
  return true;
}

__attribute__((noinline)) bool Recorder::admit_after_measuring() {
  const size_t bytes = batch_.size() + calls_.size() * sizeof(Call);
  const bool filling = bytes > kMaxBatchBytes / 2 || ids_.size() > kMaxIds / 2;
  if (filling && !std::exchange(writer_woken_, true)) wake_writer_();
  if (bytes < kMaxBatchBytes && ids_.size() < kMaxIds) return true;
  ++losses_[static_cast<size_t>(Loss::kQueueFull)];
  description_stale_ = true;
  return false;
}

uint32_t Recorder::assign(Catalogue catalogue, uint64_t key) {
  const uint32_t id = ++last_id_[catalogue];
  ids_.set(key, id);
  return id;
}

uint32_t Recorder::string_id(std::string_view text) {
  text = text.substr(0, std::min(text.find('\0'), kMaxTextBytes));
  if (text.empty()) return 0;
  const uint64_t key = key_of(kStrings, text);
  if (const uint32_t id = ids_.find(key)) return id;
  batch_.strings.append(text).push_back('\0');
  return assign(kStrings, key);
}

uint32_t Recorder::stack_id(const std::vector<Frame>& frames) {
  uint32_t caller = 0;
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    const uint32_t file = string_id(frame->file), function = string_id(frame->function);
    const uint64_t key = key_of(kFrames, caller, file, function, frame->line);
    uint32_t id = ids_.find(key);
    if (!id) {
      batch_.frames.add(caller, file, function, frame->line);
      id = assign(kFrames, key);
    }
    caller = id;
  }
  return caller;
}

uint32_t Recorder::define_site(uint64_t key, SiteKind kind, std::string_view name,
                               std::string_view domain, const std::vector<Frame>& frames) {
  batch_.sites.add(kind, thread_id(), string_id(thread_name()), string_id(name), string_id(domain),
                   stack_id(frames));
  return assign(kSites, key);
}

void Recorder::describe_process() {
  for (const auto& [key, value] : facts_) batch_.facts.add(string_id(key), string_id(value));
  for (const auto& [id, device] : devices_) {
    batch_.devices.add(id, string_id(device.name), string_id(device.uuid), device.memory_bytes,
                       device.multiprocessors, device.major, device.minor);
  }
  for (size_t reason = 0; reason < losses_.size(); ++reason) {
    if (losses_[reason]) batch_.losses.add(reason, losses_[reason]);
  }
}

}  // namespace gpulab
