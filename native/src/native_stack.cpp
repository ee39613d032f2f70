// Machine-code stacks, for programs in C, C++ or Rust.

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <unwind.h>

#include <cstdio>
#include <cstring>
#include <mutex>
#include <unordered_map>

#include "hash.h"
#include "stack.h"

namespace gpulab {
namespace {

struct Addresses {
  uintptr_t at[kMaxFrames];
  int count = 0;

  Addresses() { _Unwind_Backtrace(add, this); }

  static _Unwind_Reason_Code add(_Unwind_Context* context, void* argument) {
    auto& self = *static_cast<Addresses*>(argument);
    // One byte before the return address is still inside the call instruction.
    if (const uintptr_t returns_to = _Unwind_GetIP(context)) self.at[self.count++] = returns_to - 1;
    return self.count < kMaxFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
  }
};

// Searches an ELF image's full symbol table, which unlike dladdr covers unexported functions.
std::string function_in(std::string_view image, uintptr_t address) {
  const auto read = [&](auto& out, size_t offset) {
    if (offset > image.size() || sizeof out > image.size() - offset) return false;
    memcpy(&out, image.data() + offset, sizeof out);
    return true;
  };
  Elf64_Ehdr header;
  if (!read(header, 0)) return "";
  Elf64_Shdr table, names;
  for (size_t i = 0; i < header.e_shnum && read(table, header.e_shoff + i * sizeof table); ++i) {
    if (table.sh_type != SHT_SYMTAB) continue;
    if (!read(names, header.e_shoff + table.sh_link * sizeof names)) break;
    Elf64_Sym symbol;
    for (size_t at = 0; at < table.sh_size && read(symbol, table.sh_offset + at);
         at += sizeof symbol) {
      const size_t name = names.sh_offset + symbol.st_name;
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && address - symbol.st_value < symbol.st_size &&
          name < image.size()) {
        return std::string(image.substr(name, image.find('\0', name) - name));
      }
    }
  }
  return "";
}

std::string function_in_file(const char* path, uintptr_t address) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return "";
  struct stat status{};
  fstat(file, &status);
  void* image = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  close(file);
  if (image == MAP_FAILED) return "";
  std::string name = function_in({static_cast<char*>(image), size_t(status.st_size)}, address);
  munmap(image, status.st_size);
  return name;
}

// The file is given as MODULE+0xADDRESS, which addr2line turns into a source line.
Frame describe(uintptr_t address) {
  Dl_info info{};
  link_map* module = nullptr;
  if (!dladdr1(reinterpret_cast<void*>(address), &info, reinterpret_cast<void**>(&module),
               RTLD_DL_LINKMAP)) {
    return {"", "?", 0};
  }
  address -= module->l_addr;
  const char* path = *module->l_name ? module->l_name : "/proc/self/exe";
  const std::string function = info.dli_sname ? info.dli_sname : function_in_file(path, address);
  char suffix[24];
  snprintf(suffix, sizeof suffix, "+0x%zx", static_cast<size_t>(address));
  return {info.dli_fname + std::string(suffix), function.empty() ? "?" : function, 0};
}

class NativeStacks : public StackSource {
 public:
  uint64_t fingerprint() const override {
    const Addresses stack;
    return key_of(std::string_view(reinterpret_cast<const char*>(stack.at),
                                   stack.count * sizeof stack.at[0]));
  }

  std::vector<Frame> frames() const override {
    const Addresses stack;
    std::vector<Frame> frames;
    for (int i = 0; i < stack.count; ++i) {
      frames.push_back(remembered(stack.at[i]));
      const std::string& file = frames.back().file;
      // Everything from the driver inwards is tracing machinery.
      if (file.find("libcuda.so") != file.npos || file.find("libcupti.so") != file.npos)
        frames.clear();
    }
    return frames;
  }

  std::string name() const override { return "native"; }

 private:
  static constexpr size_t kMostRemembered = 4096;

  // describe() takes the loader's lock, so ours must not be held around it.
  Frame remembered(uintptr_t address) const {
    std::unique_lock lock(mutex_);
    if (const auto found = known_.find(address); found != known_.end()) return found->second;
    lock.unlock();
    const Frame frame = describe(address);
    lock.lock();
    if (known_.size() >= kMostRemembered) known_.clear();
    return known_[address] = frame;
  }

  mutable std::mutex mutex_;
  mutable std::unordered_map<uintptr_t, Frame> known_;
};

}  // namespace

std::unique_ptr<StackSource> native_stacks() { return std::make_unique<NativeStacks>(); }

}  // namespace gpulab
