// Switching between stacks on x86-64, without the system call that swapcontext makes.
#pragma once

// Saves the caller's registers on its stack and that stack in *from, and resumes the stack `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to);

namespace emulator {

// A stack on which switch_stack starts `entry`, which must not return. `top` is aligned to 16 bytes.
void* new_stack(char* top, void (*entry)());

}  // namespace emulator
