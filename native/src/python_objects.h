// Reads CPython's objects without calling into it.
#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>

#include "python_layout.h"
#include "utf8.h"

namespace gpulab {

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

struct PythonBuild {
  std::optional<PythonLayout> layout;  // none if its stacks cannot be read
  std::string name;                    // its version, or else why not
};

inline PythonBuild this_python() {
  const auto get_version = symbol<const char* (*)()>("Py_GetVersion");
  const auto code_type = symbol<Address>("PyCode_Type");
  if (!get_version || !code_type) return {{}, "no Python in the process"};
  const std::string banner = get_version();
  const std::string version = banner.substr(0, banner.find(' '));
  const bool released = version.find_first_not_of("0123456789.+") == std::string::npos;
  const int minor = released && version.rfind("3.", 0) == 0 ? atoi(&version[2]) : 0;
  const auto layout = python_layout(minor, symbol<const uint64_t*>("_PyRuntime"));
  // A type's tp_basicsize rules out builds whose objects carry extra fields.
  if (layout && field<long>(code_type, layout->object.length + 16) == layout->code.size)
    return {layout, "python " + version};
  return {{}, "unsupported Python " + version};
}

// Where the bytecode that a frame runs begins. `read` returns the pointer at an offset.
template <typename Read>
Address bytecode_of(Address code, int copy, const PythonLayout& layout, Read read) {
  return copy > 0 ? read(read(code, layout.copies.list), 8 + 8 * copy) : code + layout.code.size;
}

struct Text {
  std::string_view bytes;
  size_t width;
};

// `header` holds a copy of the string's header, or is the string itself.
inline Text text_of(Address object, Address header, const PythonLayout& layout) {
  const auto state = field<uint16_t>(header, layout.text.state) >> layout.text.kind_bit;
  const size_t width = state & 7;
  const bool compact = state >> 3 & 1, ascii = state >> 4 & 1;
  const Address data = !compact ? field(header, layout.text.compact_size)
                       : ascii  ? object + layout.text.ascii_size
                                : object + layout.text.compact_size;
  return {{data, field<size_t>(header, layout.object.length) * width}, width};
}

inline std::string utf8(const Text& text) {
  std::string out;
  for (size_t at = 0; at < text.bytes.size(); at += text.width) {
    uint32_t point = 0;
    memcpy(&point, &text.bytes[at], text.width);
    append_utf8(out, point);
  }
  return out;
}

}  // namespace gpulab
