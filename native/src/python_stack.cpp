// Reads the calling thread's Python frames without the GIL.
//
// Frameworks launch kernels with the GIL released, and taking it inside a driver call can
// deadlock. None is needed: this thread's frames cannot change while the thread is in here, and
// they keep their code objects alive. Nothing is written, not even a reference count.

#include <algorithm>

#include "hash.h"
#include "line_table.h"
#include "python_objects.h"
#include "stack.h"

namespace gpulab {
namespace {

struct Interpreter {
  int (*is_initialized)() = symbol<decltype(is_initialized)>("Py_IsInitialized");
  Address (*this_thread)() = symbol<decltype(this_thread)>("PyGILState_GetThisThreadState");
  Address code_type = symbol<Address>("PyCode_Type");
};

// Between two launches a stack drops out of the CPU's nearest cache, and walking it would meet one
// miss after another. Most of it is where it was, so the last walk's places are fetched at once.
struct LastWalk {
  struct Place {
    Address frame, serial;
  };
  static constexpr int kPlaces = 64;

  Place places[kPlaces];
  int count;
};
thread_local LastWalk last_walk;

class PythonStacks : public StackSource {
 public:
  PythonStacks(const Interpreter& python, const PythonLayout& layout, std::string name)
      : python_(python), layout_(layout), name_(std::move(name)) {}

  // A code object's address alone will not do: the next one often lands where a freed one was.
  // From 3.12 on each has a serial number; before that, only its contents tell them apart.
  uint64_t fingerprint() const override {
    return layout_.code.version == kAbsent ? fingerprint_by_contents() : fingerprint_by_serials();
  }

  std::vector<Frame> frames() const override {
    std::vector<Frame> frames;
    walk([&](Address frame, Address code, int offset) {
      if (!has_started(frame, code, offset)) return;
      frames.push_back({utf8(text(field(code, layout_.code.file))),
                        utf8(text(field(code, layout_.code.name))), line_at(code, offset)});
    });
    return frames;
  }

  std::string name() const override { return name_; }

 private:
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
      if (!code || field(code, layout_.object.type) != python_.code_type) continue;
      const long offset = has_owner ? field(frame, layout_.frame.position) - bytecode(frame, code)
                                    : field<int>(frame, layout_.frame.position) * 2;
      visit(frame, code, static_cast<int>(offset));
      ++depth;
    }
  }

  Address bytecode(Address frame, Address code) const {
    const int copy = layout_.copies.index == kAbsent ? 0 : field<int>(frame, layout_.copies.index);
    return bytecode_of(code, copy, layout_, field<>);
  }

  std::string_view line_table(Address code) const {
    const Address lines = field(code, layout_.code.line_table);
    return {lines + layout_.object.bytes, field<size_t>(lines, layout_.object.length)};
  }

  // Python's own function for this may take a lock.
  int line_at(Address code, int offset) const {
    const int first = field<int>(code, layout_.code.first_line);
    return layout_.frame.owner == kAbsent ? line_in_pairs(line_table(code), first, offset)
                                          : line_in_locations(line_table(code), first, offset);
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
    LastWalk& last = last_walk;
    for (int i = 0; i < last.count; ++i) {
      __builtin_prefetch(last.places[i].frame);
      __builtin_prefetch(last.places[i].frame + at.owner);
      __builtin_prefetch(last.places[i].serial);
    }
    uint64_t key = 0;
    int depth = 0;
    unsigned visited = 0;
    for (Address frame = innermost_frame(); frame && depth < kMaxFrames;
         frame = field(frame, at.previous)) {
      const bool has_source = field<char>(frame, at.owner) < kOwnedByInterpreter;
      const uintptr_t mask = 0 - uintptr_t{has_source};
      const uintptr_t code = (field<uintptr_t>(frame, at.code) & ~3 & mask) |
                             (reinterpret_cast<uintptr_t>(python_.code_type) & ~mask);
      const Address serial = reinterpret_cast<Address>(code) + serial_at;
      key = mix(key ^ (field<uintptr_t>(frame, at.position) & mask), field<uint32_t>(serial, 0));
      last.places[visited++ % LastWalk::kPlaces] = {frame, serial};
      depth += has_source;
    }
    last.count = std::min<unsigned>(visited, LastWalk::kPlaces);
    return key;
  }

  __attribute__((noinline)) uint64_t fingerprint_by_contents() const {
    uint64_t key = 0;
    walk([&](Address, Address code, int offset) {
      key = key_of(key, offset, field<int>(code, layout_.code.first_line),
                   text(field(code, layout_.code.file)).bytes,
                   text(field(code, layout_.code.name)).bytes, line_table(code));
    });
    return key;
  }

  Text text(Address object) const { return text_of(object, object, layout_); }

  const Interpreter python_;
  const PythonLayout layout_;
  const std::string name_;
};

}  // namespace

std::unique_ptr<StackSource> python_stacks() {
  const auto [layout, name] = this_python();
  if (!layout) return std::make_unique<NoStacks>(name);
  return std::make_unique<PythonStacks>(Interpreter(), *layout, name);
}

}  // namespace gpulab
