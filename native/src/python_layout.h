// Where 64-bit CPython, built with the GIL, keeps what a stack walk needs. The numbers are
// offsetof() values from each version's own headers; test_stacks.py checks them against
// `traceback` in the real interpreters. Supporting another version is one more row.
#pragma once

namespace gpulab {

constexpr int kAbsent = -1;

struct PythonLayout {
  int minor;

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
  } text;
};

// clang-format off
constexpr PythonLayout kPythonLayouts[] = {
    {10, {24, kAbsent}, {24, 32, 96, kAbsent}, {176, 104, 112, 40, 120, kAbsent, kAbsent}, {48, 72}},
    {11, {56, 8},       {48, 32, 56, 69},      {184, 112, 128, 72, 136, 168, kAbsent},     {48, 72}},
    {12, {56, 0},       { 8,  0, 56, 70},      {192, 112, 128, 68, 136, 176, 92},          {40, 56}},
    {13, {72, kAbsent}, { 8,  0, 56, 70},      {200, 112, 128, 68, 136, 184, 92},          {40, 56}},
    {14, {72, kAbsent}, { 8,  0, 56, 74},      {208, 112, 128, 68, 136, 192, 92},          {40, 56}},
};
// clang-format on

// The same in all of them.
constexpr int kObjectType = 8;
constexpr int kObjectLength = 16;
constexpr int kTypeBasicSize = 32;
constexpr int kBytesData = 32;
constexpr int kTextState = 32;
constexpr int kOwnedByGenerator = 1;
constexpr int kOwnedByInterpreter = 3;  // and above: entry frames, which have no source

}  // namespace gpulab
