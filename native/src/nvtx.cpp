#include "nvtx.h"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <unordered_set>

#include "guest.h"
#include "tracer.h"
#include "utf8.h"

namespace gpulab {
namespace {

constexpr size_t kMaxRegisteredBytes = 4 << 20;
constexpr int kMaxPushed = 256;

std::string_view text(const char* narrow) { return narrow ? narrow : ""; }

std::string text(const wchar_t* wide) {
  std::string out;
  for (; wide && *wide; ++wide) append_utf8(out, std::min<uint32_t>(*wide, 0x10ffff));
  return out;
}

std::mutex registry_mutex;

// The handle of a domain or of a registered string is the address of its text, kept for good.
const char* registered(std::string_view name) {
  static auto& names = *new std::unordered_set<std::string>;
  static size_t bytes = 0;
  std::string key(name);
  const std::lock_guard lock(registry_mutex);
  if (const auto known = names.find(key); known != names.end()) return known->c_str();
  bytes += key.size() + 80;
  if (bytes > kMaxRegisteredBytes) return "(too many registered names)";
  return names.insert(std::move(key)).first->c_str();
}

template <typename Handle, typename Char>
Handle handle_for(const Char* name) {
  const char* kept = nullptr;
  guarded([&] { kept = registered(text(name)); });
  return reinterpret_cast<Handle>(const_cast<char*>(kept));
}

template <typename Handle>
std::string_view text_of(Handle handle) {
  return text(reinterpret_cast<const char*>(handle));
}

std::string text(const nvtxEventAttributes_t* event) {
  switch (event ? event->messageType : NVTX_MESSAGE_UNKNOWN) {
    case NVTX_MESSAGE_TYPE_ASCII:
      return std::string(text(event->message.ascii));
    case NVTX_MESSAGE_TYPE_UNICODE:
      return text(event->message.unicode);
    case NVTX_MESSAGE_TYPE_REGISTERED:
      return std::string(text_of(event->message.registered));
    default:
      return "";
  }
}

template <typename Message>
nvtxRangeId_t start_in(nvtxDomainHandle_t domain, const Message* message) {
  nvtxRangeId_t range = 0;
  guarded([&] {
    if (Tracer* tracer = Tracer::get()) range = tracer->begin_range(text_of(domain), text(message));
  });
  return range;
}

void end_in(nvtxDomainHandle_t, nvtxRangeId_t range) {
  guarded([&] {
    if (Tracer* tracer = Tracer::get()) tracer->end_range(range);
  });
}

// Plain data, because a thread may still use NVTX after its destructors have run.
struct Pushed {
  struct {
    nvtxDomainHandle_t domain;
    nvtxRangeId_t range;
  } ranges[kMaxPushed];
  int count;
  int unrecorded;  // pushed on top of a full stack
};
thread_local Pushed pushed;

// Each domain nests on its own.
int depth_in(nvtxDomainHandle_t domain) {
  return std::count_if(pushed.ranges, pushed.ranges + pushed.count,
                       [&](const auto& open) { return open.domain == domain; });
}

template <typename Message>
int push_in(nvtxDomainHandle_t domain, const Message* message) {
  const int depth = depth_in(domain);
  if (pushed.count == kMaxPushed) return depth + pushed.unrecorded++;
  pushed.ranges[pushed.count++] = {domain, start_in(domain, message)};
  return depth;
}

int pop_in(nvtxDomainHandle_t domain) {
  if (pushed.unrecorded) return depth_in(domain) + --pushed.unrecorded;
  for (int at = pushed.count - 1; at >= 0; --at) {
    if (pushed.ranges[at].domain != domain) continue;
    end_in(domain, pushed.ranges[at].range);
    std::copy(pushed.ranges + at + 1, pushed.ranges + pushed.count--, pushed.ranges + at);
    return depth_in(domain);
  }
  return -1;
}

template <typename Message>
nvtxRangeId_t start(const Message* message) {
  return start_in(nullptr, message);
}
void end(nvtxRangeId_t range) { end_in(nullptr, range); }

template <typename Message>
int push(const Message* message) {
  return push_in(nullptr, message);
}
int pop() { return pop_in(nullptr); }

template <typename Char>
nvtxStringHandle_t register_string(nvtxDomainHandle_t, const Char* name) {
  return handle_for<nvtxStringHandle_t>(name);
}

// Ranges that were open at a fork belong to the parent's trace.
void after_fork_in_child() {
  registry_mutex.unlock();
  for (auto& open : pushed.ranges) open.range = 0;
}

class Module {
 public:
  Module(const NvtxExportTableCallbacks& callbacks, NvtxCallbackModule module) {
    if (!callbacks.GetModuleFunctionTable(module, &table_, &size_)) size_ = 0;
  }

  template <typename Function>
  void set(unsigned id, Function* function) const {
    if (id < size_ && table_[id]) *table_[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  }

 private:
  NvtxFunctionTable table_ = nullptr;
  unsigned size_ = 0;
};

}  // namespace

bool install_nvtx(NvtxGetExportTableFunc_t get_export_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_export_table(NVTX_ETID_CALLBACKS));
  if (!callbacks) return false;
  [[maybe_unused]] static const int once = pthread_atfork(
      [] { registry_mutex.lock(); }, [] { registry_mutex.unlock(); }, after_fork_in_child);

  const Module core(*callbacks, NVTX_CB_MODULE_CORE);
  core.set(NVTX_CBID_CORE_RangeStartEx, start<nvtxEventAttributes_t>);
  core.set(NVTX_CBID_CORE_RangeStartA, start<char>);
  core.set(NVTX_CBID_CORE_RangeStartW, start<wchar_t>);
  core.set(NVTX_CBID_CORE_RangeEnd, end);
  core.set(NVTX_CBID_CORE_RangePushEx, push<nvtxEventAttributes_t>);
  core.set(NVTX_CBID_CORE_RangePushA, push<char>);
  core.set(NVTX_CBID_CORE_RangePushW, push<wchar_t>);
  core.set(NVTX_CBID_CORE_RangePop, pop);

  const Module domains(*callbacks, NVTX_CB_MODULE_CORE2);
  domains.set(NVTX_CBID_CORE2_DomainRangeStartEx, start_in<nvtxEventAttributes_t>);
  domains.set(NVTX_CBID_CORE2_DomainRangeEnd, end_in);
  domains.set(NVTX_CBID_CORE2_DomainRangePushEx, push_in<nvtxEventAttributes_t>);
  domains.set(NVTX_CBID_CORE2_DomainRangePop, pop_in);
  domains.set(NVTX_CBID_CORE2_DomainRegisterStringA, register_string<char>);
  domains.set(NVTX_CBID_CORE2_DomainRegisterStringW, register_string<wchar_t>);
  domains.set(NVTX_CBID_CORE2_DomainCreateA, handle_for<nvtxDomainHandle_t, char>);
  domains.set(NVTX_CBID_CORE2_DomainCreateW, handle_for<nvtxDomainHandle_t, wchar_t>);
  return true;
}

}  // namespace gpulab
