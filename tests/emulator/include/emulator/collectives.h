// CUDA's barriers, shuffles, votes and warp reductions.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>

#include "emulator/shared_memory.h"
#include "emulator/threads.h"

constexpr int warpSize = 32;

inline void __syncthreads() { emulator::wait_at_barrier(0, 0); }
inline int __syncthreads_count(int vote) { return emulator::wait_at_barrier(0, 0, vote).yes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) > 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }
inline void __nanosleep(unsigned) { emulator::sleep(); }
[[noreturn]] inline void __trap() { emulator::fail("the kernel trapped"); }

inline void __syncwarp(unsigned mask = ~0u) {
  char nothing;
  emulator::meet_some(mask, nothing, [](char* const*) {});
}

namespace emulator {

inline int lane() { return threadIdx.x % 32; }

// A value from a lane that takes no part is poison.
template <typename T>
T shuffle(unsigned mask, T value, int source) {
  struct Exchange {
    T given, taken;
    int source;
  } mine{value, value, source};
  meet_some(mask, mine, [](Exchange* const* lanes) {
    for (int i = 0; i < 32; ++i) {
      if (!lanes[i]) continue;
      if (const Exchange* from = lanes[lanes[i]->source]) {
        lanes[i]->taken = from->given;
      } else {
        std::memset(static_cast<void*>(&lanes[i]->taken), kPoison, sizeof(T));
      }
    }
  });
  return mine.taken;
}

template <typename T, typename F>
T reduce(unsigned mask, T value, F combine) {
  meet_some(mask, value, [combine](T* const* lanes) {
    T* const* first = std::find_if(lanes, lanes + 32, std::identity());
    T total = **first;
    for (T* const* each = first + 1; each < lanes + 32; ++each) total = *each ? combine(total, **each) : total;
    for (int i = 0; i < 32; ++i) {
      if (lanes[i]) *lanes[i] = total;
    }
  });
  return value;
}

}  // namespace emulator

template <typename T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, (emulator::lane() & -width) | (source & (width - 1)));
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = emulator::lane(), step = delta % 32;
  return emulator::shuffle(mask, value, lane % width >= step ? lane - step : lane);
}

template <typename T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = emulator::lane(), step = delta % 32;
  return emulator::shuffle(mask, value, lane % width + step < width ? lane + step : lane);
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = emulator::lane(), source = lane ^ (bits & 31);
  return emulator::shuffle(mask, value, source / width <= lane / width ? source : lane);
}

inline unsigned __reduce_or_sync(unsigned mask, unsigned x) { return emulator::reduce(mask, x, std::bit_or<>()); }
inline unsigned __reduce_and_sync(unsigned mask, unsigned x) { return emulator::reduce(mask, x, std::bit_and<>()); }
inline unsigned __reduce_xor_sync(unsigned mask, unsigned x) { return emulator::reduce(mask, x, std::bit_xor<>()); }

template <std::integral T>
T __reduce_add_sync(unsigned mask, T x) {
  return emulator::reduce(mask, x, std::plus<T>());
}

template <std::integral T>
T __reduce_min_sync(unsigned mask, T x) {
  return emulator::reduce(mask, x, [](T a, T b) { return std::min(a, b); });
}

template <std::integral T>
T __reduce_max_sync(unsigned mask, T x) {
  return emulator::reduce(mask, x, [](T a, T b) { return std::max(a, b); });
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  return __reduce_or_sync(mask, vote ? 1u << emulator::lane() : 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
