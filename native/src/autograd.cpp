// libtorch has no stable ABI. A node's layout is told from the kind of pointer that leads to it,
// and a wrong guess gives numbers that no forward pass has noted.
#include "autograd.h"

#include <dlfcn.h>

#include <memory>
#include <new>

#include "python_objects.h"

namespace gpulab {
namespace {

// A node begins with its vtable and what its smart pointer needs. Then come sequence_nr_,
// topological_nr_, has_parent_ and thread_id_.
constexpr int kReferences = 8;
constexpr int kAfterIntrusiveCount = 16, kAfterWeakThis = 24;
constexpr int kThreadAfterSequence = 24;

}  // namespace

// Room for a std::shared_ptr, which older releases return, or a c10::intrusive_ptr.
struct Autograd::NodePointer {
  Address node = nullptr;
  Address control = nullptr;  // only a shared_ptr has one
  ~NodePointer() {}           // so that it is returned as those are
};

Autograd::Autograd() {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!torch) return;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(torch, name));
  };
  find(peek_, "_ZN2at15sequence_number4peekEv");
  find(thread_, "_ZN2at14RecordFunction15currentThreadIdEv");
  find(current_node_, "_ZN5torch8autograd16get_current_nodeEv");
}

std::optional<NodeNumber> Autograd::running() const {
  alignas(NodePointer) char room[sizeof(NodePointer)] = {};
  // The compiler must keep the zeros, which an intrusive_ptr leaves in the second word.
  __asm__ __volatile__("" : : "r"(room) : "memory");
  const NodePointer& pointer = *new (room) NodePointer(current_node_());
  if (!pointer.node) return std::nullopt;
  const int at = pointer.control ? kAfterWeakThis : kAfterIntrusiveCount;
  const NodeNumber number{field<uint64_t>(pointer.node, at + kThreadAfterSequence),
                          field<uint64_t>(pointer.node, at)};
  // The engine holds references of its own, so giving ours back frees nothing.
  if (pointer.control) {
    std::launder(reinterpret_cast<std::shared_ptr<void>*>(room))->reset();
  } else {
    auto* references = reinterpret_cast<uint64_t*>(const_cast<char*>(pointer.node) + kReferences);
    __atomic_fetch_sub(references, 1, __ATOMIC_ACQ_REL);
  }
  return number;
}

}  // namespace gpulab
