// Reads the calling thread's Python frames without the GIL.
//
// Frameworks launch kernels with the GIL released, and taking it inside a driver call can
// deadlock. None is needed: this thread's frames cannot change while the thread is in here, and
// they keep their code objects alive. Nothing is written, not even a reference count.

#include <dlfcn.h>

#include <cstdio>
#include <cstring>

#include "hash.h"
#include "python_layout.h"
#include "stack.h"
#include "utf8.h"

namespace gpulab {
namespace {

using Address = const char*;

template <typename T = Address>
T field(Address object, int offset) {
  T value;
  memcpy(&value, object + offset, sizeof value);
  return value;
}

template <typename T>
T symbol(const char* name) {
  return reinterpret_cast<T>(dlsym(RTLD_DEFAULT, name));
}

struct Interpreter {
  const char* (*version)() = symbol<decltype(version)>("Py_GetVersion");
  int (*is_initialized)() = symbol<decltype(is_initialized)>("Py_IsInitialized");
  Address (*this_thread)() = symbol<decltype(this_thread)>("PyGILState_GetThisThreadState");
  int (*line_at)(Address, int) = symbol<decltype(line_at)>("PyCode_Addr2Line");
  Address code_type = symbol<Address>("PyCode_Type");
};

class PythonStacks : public StackSource {
 public:
  PythonStacks(const Interpreter& python, const PythonLayout& layout, std::string version)
      : python_(python), layout_(layout), version_(std::move(version)) {}

  // A code object's address alone will not do: the next one often lands where a freed one was.
  // From 3.12 on each has a serial number; before that, only its contents tell them apart.
  uint64_t fingerprint() const override {
    return layout_.code.version == kAbsent ? fingerprint_by_contents() : fingerprint_by_serials();
  }

  std::vector<Frame> frames() const override {
    std::vector<Frame> frames;
    walk([&](Address frame, Address code, int offset) {
      if (!has_started(frame, code, offset)) return;
      frames.push_back({utf8(field(code, layout_.code.file)), utf8(field(code, layout_.code.name)),
                        python_.line_at(code, offset)});
    });
    return frames;
  }

  std::string name() const override { return "python " + version_; }

 private:
  struct Text {
    std::string_view bytes;
    size_t width;
  };

  Address innermost_frame() const {
    // Finalisation clears this flag before it frees the frames of daemon threads.
    if (!python_.is_initialized()) return nullptr;
    const Address thread = python_.this_thread();
    if (!thread) return nullptr;
    const Address frame = field(thread, layout_.thread.frame);
    if (!frame || layout_.thread.indirect == kAbsent) return frame;
    return field(frame, layout_.thread.indirect);
  }

  // Visits each frame with its code object and its byte offset into the bytecode.
  template <typename Visit>
  void walk(Visit visit) const {
    int depth = 0;
    for (Address frame = innermost_frame(); frame && depth < kMaxFrames;
         frame = field(frame, layout_.frame.previous)) {
      const bool has_owner = layout_.frame.owner != kAbsent;
      if (has_owner && field<char>(frame, layout_.frame.owner) >= kOwnedByInterpreter) continue;
      // 3.14 tags the low bits of this reference.
      const auto code = reinterpret_cast<Address>(field<uintptr_t>(frame, layout_.frame.code) & ~3);
      if (!code || field(code, kObjectType) != python_.code_type) continue;
      const long offset = has_owner
                              ? field(frame, layout_.frame.position) - (code + layout_.code.size)
                              : field<int>(frame, layout_.frame.position) * 2;
      visit(frame, code, static_cast<int>(offset));
      ++depth;
    }
  }

  // Python hides frames that are still being set up, such as the shim under __init__.
  bool has_started(Address frame, Address code, int offset) const {
    return layout_.code.first_traceable == kAbsent ||
           field<char>(frame, layout_.frame.owner) == kOwnedByGenerator ||
           offset >= field<int>(code, layout_.code.first_traceable) * 2;
  }

  // This runs between long stretches of other code, when a mispredicted branch costs as much as
  // the rest of a frame. So entry frames are not skipped but masked out.
  uint64_t fingerprint_by_serials() const {
    const auto at = layout_.frame;
    const int serial_at = layout_.code.version;
    uint64_t key = 0;
    int depth = 0;
    for (Address frame = innermost_frame(); frame && depth < kMaxFrames;
         frame = field(frame, at.previous)) {
      const bool has_source = field<char>(frame, at.owner) < kOwnedByInterpreter;
      const uintptr_t mask = 0 - uintptr_t{has_source};
      const uintptr_t code = (field<uintptr_t>(frame, at.code) & ~3 & mask) |
                             (reinterpret_cast<uintptr_t>(python_.code_type) & ~mask);
      const uint64_t serial = field<uint32_t>(reinterpret_cast<Address>(code), serial_at);
      key = mix(key ^ (field<uintptr_t>(frame, at.position) & mask), serial);
      depth += has_source;
    }
    return key;
  }

  __attribute__((noinline)) uint64_t fingerprint_by_contents() const {
    uint64_t key = 0;
    walk([&](Address, Address code, int offset) {
      const Address lines = field(code, layout_.code.line_table);
      key = key_of(key, offset, field<int>(code, layout_.code.first_line),
                   text(field(code, layout_.code.file)).bytes,
                   text(field(code, layout_.code.name)).bytes,
                   std::string_view(lines + kBytesData, field<size_t>(lines, kObjectLength)));
    });
    return key;
  }

  Text text(Address object) const {
    const auto state = field<uint8_t>(object, kTextState);
    const size_t width = state >> 2 & 7;
    const bool compact = state >> 5 & 1, ascii = state >> 6 & 1;
    const Address data = !compact ? field(object, layout_.text.compact_size)
                         : ascii  ? object + layout_.text.ascii_size
                                  : object + layout_.text.compact_size;
    return {{data, field<size_t>(object, kObjectLength) * width}, width};
  }

  std::string utf8(Address object) const {
    const auto [bytes, width] = text(object);
    std::string out;
    for (size_t at = 0; at < bytes.size(); at += width) {
      uint32_t point = 0;
      memcpy(&point, &bytes[at], width);
      append_utf8(out, point);
    }
    return out;
  }

  const Interpreter python_;
  const PythonLayout layout_;
  const std::string version_;
};

}  // namespace

std::unique_ptr<StackSource> python_stacks() {
  const Interpreter python;
  if (!python.version || !python.is_initialized || !python.this_thread || !python.line_at ||
      !python.code_type) {
    return std::make_unique<NoStacks>("no Python in the process");
  }
  const std::string banner = python.version();
  const std::string version = banner.substr(0, banner.find(' '));
  const bool free_threaded = banner.find("free-threading") != std::string::npos;
  const bool released = version.find_first_not_of("0123456789.+") == std::string::npos;
  for (const PythonLayout& layout : kPythonLayouts) {
    // The size rules out builds whose objects carry extra fields.
    if (released && !free_threaded &&
        version.find("3." + std::to_string(layout.minor) + ".") == 0 &&
        field<long>(python.code_type, kTypeBasicSize) == layout.code.size) {
      return std::make_unique<PythonStacks>(python, layout, version);
    }
  }
  return std::make_unique<NoStacks>("unsupported Python " + version +
                                    (free_threaded ? " (free-threaded)" : ""));
}

}  // namespace gpulab
