#include "fiber.h"

asm(R"(
  .pushsection .text
  .globl switch_stack
  .hidden switch_stack
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {

void* new_stack(char* top, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** stack = reinterpret_cast<void**>(top);
  *--stack = nullptr;  // the return address of `entry`, at which a backtrace ends
  *--stack = reinterpret_cast<void*>(entry);
  return stack - kSavedRegisters;
}

}  // namespace emulator
