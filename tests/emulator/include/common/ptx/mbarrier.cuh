// Stands in for ffi/common/ptx/mbarrier.cuh, which says what each function does.
#pragma once

#include <cstdint>

#include "common/ptx/instructions.cuh"

namespace jax_ssm::ptx {

class MBarrier {
 public:
  void init(int arrivals) { arrivals_ = pending_ = arrivals, phase_ = bytes_ = 0; }

  void arrive() { arrive_expecting(0); }

  void arrive_expecting(int bytes) {
    --pending_;
    count_bytes(-bytes);
  }

  // The stand-in for tma.cuh calls this when a copy lands.
  void count_bytes(int bytes) {
    bytes_ += bytes;
    if (pending_ == 0 && bytes_ == 0) pending_ = arrivals_, ++phase_;
  }

  void arrive_after_copies() {
    commit_copies();
    wait_copies<0>();
    arrive();
  }

  void wait(uint32_t phase) {
    while (phase_ % 2 == phase % 2) emulator::sleep();
  }

 private:
  uint16_t arrivals_, pending_;
  uint32_t phase_ : 1;
  int32_t bytes_ : 31;
};

}  // namespace jax_ssm::ptx
