#include "sampler_python.h"

#include <link.h>

#include <stdexcept>

#include "hash.h"
#include "line_table.h"

namespace gpulab {
namespace {

constexpr int kNextThread = 8;
constexpr int kLongestThreadState = 256;  // as far as its pthread
constexpr size_t kMostThreads = 1024, kMostCodes = 20'000;
constexpr size_t kLongestText = 16 << 10, kLongestLineTable = 1 << 20;
constexpr int kLongestCodeHeader = 256;
// A freed code object's address is soon reused, so what is known of one is checked this often.
constexpr int64_t kTrustedNs = 20'000'000;

// How the GIL begins, in every version. Its conditions and mutexes follow.
struct Gil {
  unsigned long interval;
  Address holder;
  int locked;
};
constexpr size_t kGilBytes = 208;

}  // namespace

std::vector<Frame> SampledStack::frames() const {
  std::vector<Frame> frames;
  for (const auto& [code, offset] : places_) {
    const int line = has_line_pairs_
                         ? line_in_pairs(code->line_table, code->first_line, offset)
                         : line_in_locations(code->line_table, code->first_line, offset);
    frames.push_back({code->file, code->function, line});
  }
  return frames;
}

// Where the layouts say nothing, the caller's own thread shows where things are.
PythonThreads::PythonThreads() {
  const PythonBuild python = this_python();
  if (!(layout_ = python.layout)) throw std::runtime_error(python.name);
  const Address state = symbol<Address (*)()>("PyThreadState_Get")();
  interpreter_ = symbol<Address (*)()>("PyInterpreterState_Get")();
  if (!memory_.get(code_type_, layout_->object.type))
    throw std::runtime_error("the host forbids process_vm_readv");
  while (field<pthread_t>(state, pthread_at_) != pthread_self()) {
    if ((pthread_at_ += sizeof(Address)) > kLongestThreadState)
      throw std::runtime_error("this Python keeps its threads in an unknown way");
  }
  find_gil(state);
}

void PythonThreads::find_gil(Address state) {
  const auto runtime = symbol<Address>("_PyRuntime");
  Dl_info file;
  void* entry = nullptr;
  if (!runtime || !dladdr1(runtime, &file, &entry, RTLD_DL_SYMENT) || !entry) return;
  const size_t size = static_cast<const ElfW(Sym)*>(entry)->st_size;
  for (size_t at = 0; !gil_ && at + kGilBytes <= size; at += sizeof(Address)) {
    const auto gil = field<Gil>(runtime, at);
    const bool is_interval = gil.interval > 0 && gil.interval < UINT32_MAX;
    if (is_interval && gil.holder == state && gil.locked == 1) gil_ = runtime + at;
  }
}

bool PythonThreads::is_in_gil(uintptr_t futex) const {
  return gil_ && futex - reinterpret_cast<uintptr_t>(gil_) < kGilBytes;
}

std::vector<PythonThread> PythonThreads::list() {
  Gil gil{};
  if (gil_) read_safely(gil_, &gil, sizeof gil);
  memory_.forget();
  std::vector<PythonThread> threads;
  for (Address state = first_thread_(interpreter_); state && threads.size() < kMostThreads;
       state = memory_.get(state, kNextThread)) {
    threads.push_back({state, memory_.get(state, pthread_at_), gil.locked && gil.holder == state});
  }
  return threads;
}

bool PythonThreads::read_stack(const PythonThread& thread, int64_t now, SampledStack& stack) {
  const auto at = layout_->frame;
  const bool has_owner = at.owner != kAbsent;
  memory_.forget();
  memory_.failed = false;
  stack.places_.clear();
  stack.fingerprint_ = 0;
  stack.has_line_pairs_ = !has_owner;
  Address frame = memory_.get(thread.state, layout_->thread.frame);
  if (frame && layout_->thread.indirect != kAbsent)
    frame = memory_.get(frame, layout_->thread.indirect);
  for (int seen = 0; frame && stack.places_.size() < kMaxFrames;
       frame = memory_.get(frame, at.previous)) {
    if (++seen > 4 * kMaxFrames) return false;
    const char owner = has_owner ? memory_.get<char>(frame, at.owner) : 0;
    if (owner >= kOwnedByInterpreter) continue;
    // 3.14 tags the low bits of this reference.
    const auto address = reinterpret_cast<Address>(memory_.get<uintptr_t>(frame, at.code) & ~3);
    auto code = code_at(address, now);
    if (!code) return false;
    const int index = layout_->copies.index;
    const auto read = [&](Address object, int place) { return memory_.get(object, place); };
    const auto first = reinterpret_cast<intptr_t>(bytecode_of(
        address, index == kAbsent ? 0 : memory_.get<int>(frame, index), *layout_, read));
    const long offset = has_owner ? memory_.get<intptr_t>(frame, at.position) - first
                                  : memory_.get<int>(frame, at.position) * 2L;
    if (offset < -2 || offset >= code->size) return false;
    // Python hides frames that are still being set up, such as the shim under __init__.
    if (offset < code->first_offset && owner != kOwnedByGenerator) continue;
    stack.fingerprint_ = key_of(stack.fingerprint_, code->identity, offset);
    stack.places_.emplace_back(std::move(code), offset);
  }
  return !memory_.failed;
}

std::shared_ptr<const PythonCode> PythonThreads::code_at(Address address, int64_t now) {
  if (codes_.size() > kMostCodes) codes_.clear();
  KnownCode& known = codes_[address];
  if (known.code && now - known.checked < kTrustedNs) return known.code;
  const auto at = layout_->code;
  char header[kLongestCodeHeader];
  if (!read_safely(address, header, at.size) || field(header, layout_->object.type) != code_type_)
    return known.code = nullptr;
  const uint64_t key =
      key_of(field<uintptr_t>(header, at.file), field<uintptr_t>(header, at.name),
             field<uintptr_t>(header, at.line_table), field<int>(header, at.first_line),
             at.version == kAbsent ? 0 : field<int>(header, at.version));
  known = {known.code && known.header == key ? known.code : read_code(header), key, now};
  return known.code;
}

std::shared_ptr<const PythonCode> PythonThreads::read_code(Address header) const {
  const auto at = layout_->code;
  auto code = std::make_shared<PythonCode>();
  const Address lines = field(header, at.line_table);
  size_t length = 0;
  if (!read_text(field(header, at.file), code->file) ||
      !read_text(field(header, at.name), code->function) ||
      !read_safely(lines + layout_->object.length, &length, sizeof length) ||
      length > kLongestLineTable)
    return nullptr;
  code->line_table.resize(length);
  if (!read_safely(lines + layout_->object.bytes, code->line_table.data(), length)) return nullptr;
  const bool holds_bytecode = at.first_traceable != kAbsent;
  code->first_line = field<int>(header, at.first_line);
  code->first_offset = holds_bytecode ? field<int>(header, at.first_traceable) * 2 : 0;
  code->size = holds_bytecode ? field<size_t>(header, layout_->object.length) * 2 : INT32_MAX;
  code->identity = key_of(code->file, code->function, code->first_line, code->line_table);
  return code;
}

bool PythonThreads::read_text(Address object, std::string& out) const {
  char header[128] = {};
  if (!read_safely(object, header, layout_->text.ascii_size)) return false;
  read_safely(object, header, layout_->text.compact_size + sizeof(Address));
  const auto [bytes, width] = text_of(object, header, *layout_);
  if (bytes.size() > kLongestText || (width != 1 && width != 2 && width != 4)) return false;
  std::string copy(bytes.size(), '\0');
  if (!read_safely(bytes.data(), copy.data(), copy.size())) return false;
  out = utf8({copy, width});
  return true;
}

}  // namespace gpulab
