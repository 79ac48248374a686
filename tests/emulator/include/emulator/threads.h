// CUDA threads as fibers. A thread runs until it must meet others, so all that is shared needs no lock.
#pragma once

#include <vector_types.h>

#include <cstdint>
#include <string>

#pragma GCC visibility push(default)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace emulator {

// A function and its closure. In a meeting it gets what each thread deposited, or null for one that is not there.
struct Action {
  void (*run)(const void* closure, void* const* deposits);
  const void* closure;
};

// Runs `kernel` in every thread of every block. `module_tls` is any thread_local of the kernel's library.
void run_grid(Action kernel, int blocks, int threads, int shared_bytes, const void* module_tls);

// Abandons the launch, which then throws `message` with the block, the thread and the line of source.
[[noreturn]] void fail(const std::string& message);

void meet_lanes(uint32_t mask, bool may_have_exited, void* deposit, Action action);
void meet_four_warps(void* deposit, Action action);

// Barrier `id` opens once `threads` threads have come, or with 0, all that have not exited.
struct Votes {
  int yes, all;
};
Votes wait_at_barrier(int id, int threads, bool vote = false);
void arrive_at_barrier(int id, int threads);

// Lets all the others run as far as they can. A loop that polls memory must call it.
void sleep();

template <typename T, typename F>
Action action_of(const F& f) {
  return {[](const void* f, void* const* all) { (*static_cast<const F*>(f))(reinterpret_cast<T* const*>(all)); }, &f};
}

// All 32 lanes deposit `mine` and wait. Then f(T* const* lanes) runs once, and may read and write every deposit.
template <typename T, typename F>
void meet_warp(T& mine, const F& f) {
  meet_lanes(~0u, false, &mine, action_of<T>(f));
}

// The same for the 128 threads of an aligned group of four warps.
template <typename T, typename F>
void meet_warpgroup(T& mine, const F& f) {
  meet_four_warps(&mine, action_of<T>(f));
}

// The same for the lanes in `mask` that have not exited. The other lanes' entries are null.
template <typename T, typename F>
void meet_some(uint32_t mask, T& mine, const F& f) {
  meet_lanes(mask, true, &mine, action_of<T>(f));
}

}  // namespace emulator

#pragma GCC visibility pop
