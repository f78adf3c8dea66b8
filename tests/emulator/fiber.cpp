#include "fiber.h"

#include <sys/mman.h>

#include <new>

#ifdef __x86_64__
// swapcontext makes a system call for the signal mask, which would take most of the emulator's
// time.
extern "C" void voxloss_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .hidden voxloss_switch_stacks
  .globl voxloss_switch_stacks
  .type voxloss_switch_stacks, @function
voxloss_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");
#endif

namespace voxloss::emulator {
namespace {

constexpr size_t kGuardBytes = 64 << 10;
constexpr size_t kStackBytes = 128 << 10;

}  // namespace

void Fiber::start(void (*entry)()) {
  if (stack_ == nullptr) {
    void* mapping = mmap(nullptr, kGuardBytes + kStackBytes, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED || mprotect(mapping, kGuardBytes, PROT_NONE) != 0) {
      throw std::bad_alloc();
    }
    stack_ = static_cast<char*>(mapping) + kGuardBytes;
    // Staggered, or the tops of all stacks would compete for the same few cache sets.
    static size_t stacks = 0;
    stack_bytes_ = kStackBytes - stacks++ % 64 * 320;
  }
#ifdef __x86_64__
  // Six saved registers, the address that `ret` takes, and a null one that ends a backtrace.
  void** top = reinterpret_cast<void**>(stack_ + stack_bytes_);
  top[-1] = nullptr;
  top[-2] = reinterpret_cast<void*>(entry);
  stack_pointer_ = top - 8;
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack_;
  context_.uc_stack.ss_size = stack_bytes_;
  context_.uc_link = nullptr;
  makecontext(&context_, entry, 0);
#endif
}

void Fiber::switch_to(Fiber& other) {
#ifdef __x86_64__
  voxloss_switch_stacks(&stack_pointer_, other.stack_pointer_);
#else
  swapcontext(&context_, &other.context_);
#endif
}

}  // namespace voxloss::emulator
