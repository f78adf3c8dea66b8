#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace voxloss::emulator {

// A stack, and where execution stands on it. One that is never started stands for its caller's.
class Fiber {
 public:
  // Forgets whatever ran here before. `entry` must not return.
  void start(void (*entry)());

  // Suspends this fiber, which must be the running one.
  void switch_to(Fiber& other);

 private:
  char* stack_ = nullptr;  // Kept for the life of the process.
  size_t stack_bytes_ = 0;
#ifdef __x86_64__
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace voxloss::emulator
