// Where 64-bit CPython keeps what a stack walk needs. From 3.13 on, the interpreter publishes most
// of it. test_stacks.py checks every version against `traceback` in the real interpreter.
#pragma once

#include <cstdint>
#include <cstring>
#include <iterator>
#include <optional>

namespace gpulab {

constexpr int kAbsent = -1;

struct PythonLayout {
  struct {
    int frame;     // PyThreadState: the current frame, or the _PyCFrame that points to it
    int indirect;  // _PyCFrame.current_frame
  } thread;

  struct {
    int previous;
    int code;
    int position;  // an instruction index in 3.10, a pointer into the bytecode afterwards
    int owner;
  } frame;

  struct {
    int size;  // without bytecode, which follows from 3.11 on
    int file;
    int name;  // qualified from 3.11 on
    int first_line;
    int line_table;
    int first_traceable;
    int version;
  } code;

  struct {
    int ascii_size;
    int compact_size;
    int state = 32;
    int kind_bit = 2;
  } text;

  struct {
    int type = 8;
    int length = 16;
    int bytes = 32;  // of a bytes object
  } object = {};

  // From 3.14, each thread of a free-threaded build runs its own copy of the bytecode.
  struct {
    int index = kAbsent;  // in a frame
    int list = kAbsent;   // in a code object
  } copies = {};
};

// For 3.10 to 3.12, by offsetof() in their own headers.
// clang-format off
constexpr PythonLayout kUnpublishedLayouts[] = {
    {{24, kAbsent}, {24, 32, 96, kAbsent}, {176, 104, 112, 40, 120, kAbsent, kAbsent}, {48, 72}},
    {{56, 8},       {48, 32, 56, 69},      {184, 112, 128, 72, 136, 168, kAbsent},     {48, 72}},
    {{56, 0},       { 8,  0, 56, 70},      {192, 112, 128, 68, 136, 176, 92},          {40, 56}},
};
// clang-format on

// For 3.13 on: the 64-bit word of _Py_DebugOffsets at which each of its sections begins.
struct Sections {
  int thread, frame, code, object, bytes, text;
};
constexpr Sections kSections[] = {
    {19, 28, 34, 44, 64, 67}, {22, 31, 39, 50, 74, 77}, {22, 39, 47, 58, 86, 89}};

inline std::optional<PythonLayout> python_layout(int minor, const uint64_t* published) {
  if (minor >= 10 && minor <= 12) return kUnpublishedLayouts[minor - 10];
  if (minor < 13 || minor - 13 >= static_cast<int>(std::size(kSections))) return {};
  if (!published || memcmp(published, "xdebugpy", 8)) return {};
  const auto [thread, frame, code, object, bytes, text] = kSections[minor - 13];
  const auto at = [&](int word) { return static_cast<int>(published[word]); };
  const bool has_copies = published[2] && minor >= 14;

  PythonLayout layout{};
  layout.thread = {at(thread + 4), kAbsent};
  layout.frame = {at(frame + 1), at(frame + 2), at(frame + 3), at(frame + 5)};
  // The last two are not published, but their neighbours are.
  const int first_traceable = at(has_copies ? code + 10 : code + 9) - 16;
  layout.code = {at(code + 9), at(code + 1),    at(code + 3),    at(code + 5),
                 at(code + 4), first_traceable, at(code + 7) - 4};
  layout.text = {at(text + 3), at(text + 3) + 16, at(text + 1), has_copies ? 8 : 2};
  layout.object = {at(object + 1), at(bytes + 1), at(bytes + 2)};
  if (has_copies) layout.copies = {at(frame + 7), at(code + 10)};
  const int length = layout.object.length;
  const bool holds_together = layout.object.type == length - 8 && at(text + 2) == length &&
                              layout.text.state == length + 16 && length <= 32;
  return holds_together ? std::optional(layout) : std::nullopt;
}

// The same in all of them.
constexpr int kOwnedByGenerator = 1;
constexpr int kOwnedByInterpreter = 3;  // and above: entry frames, which have no source

}  // namespace gpulab
