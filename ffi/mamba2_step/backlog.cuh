// The tokens that a head's state in memory does not include yet.
//
// At a large batch a step's time goes to reading and writing the state. So a step may keep its token's convolved x and
// B and its dt, and leave the state unwritten. Its output then comes from the old state S and those tokens: S . C, and
// a term (B . C) dt x for each, with their decays. The step that next writes the state applies them to it first. The
// idea is that of ReplaySSM.
#pragma once

#include "common/ptx/instructions.cuh"
#include "recurrent/mixer.cuh"
#include "recurrent/ssd_state.cuh"

namespace jax_ssm::mixer {

constexpr int kMaxBacklog = 7;

struct BacklogParams {
  void* entries;       // [sequence, head, capacity, width] of the type of x: x, B, dt and padding
  int capacity;        // at most kMaxBacklog
  int width;           // p + n + 8, where p and n are multiples of 8
  const int* behind;   // [sequence], the entries that are in use
  const bool* defers;  // [sequence], whether this step adds one and leaves the state unwritten
};

inline BacklogParams backlog_of(const Call& call) {
  const Buffer entries = call.result("backlog");
  if (!entries) return {};
  if (entries.dim(2) > kMaxBacklog) throw std::invalid_argument("mamba2_step: the backlog has more than 7 entries");
  return {entries.vectors(), entries.dim(2), entries.dim(3), call.operand("behind").as<const int>(),
          call.operand("defers").as<const bool>()};
}

struct NoBacklog {
  static constexpr bool defers = false;
  __device__ __forceinline__ NoBacklog(const StepParams&, const BacklogParams&, int, const Sequence&) {}
};

// One head's backlog. It takes `capacity * width` elements of dynamic shared memory.
template <typename T>
class Backlog {
 public:
  bool defers;

  // Starts the loads.
  __device__ __forceinline__ Backlog(const StepParams& params, const BacklogParams& backlog, int index,
                                     const Sequence& sequence)
      : params_(params),
        width_(backlog.width),
        count_(sequence.length ? min(max(backlog.behind[index], 0), backlog.capacity) : 0),
        entries_(static_cast<T*>(backlog.entries) + flat(blockIdx.x, backlog.capacity * width_, 0)) {
    defers = backlog.defers[index] && count_ < backlog.capacity && sequence.read == sequence.write;
    constexpr int kVector = 16 / sizeof(T);
#pragma unroll 1
    for (int i = threadIdx.x * kVector; i < count_ * width_; i += blockDim.x * kVector) {
      ptx::copy_async(staged() + i, entries_ + i);
    }
    ptx::commit_copies();
    if (threadIdx.x < count_) dt_ = entries_[threadIdx.x * width_ + params.p + params.n];
  }

  // Finishes the loads. If the step defers, it also adds its token, of which `value` is this thread's channel. The
  // block's barrier must come between this and `replay` or `output`.
  __device__ __forceinline__ void stage(float2* steps, float value, float dt, float rate, float bias) const {
    const int channels = params_.p + params_.n, place = count_ * width_ + threadIdx.x;
    if (defers && threadIdx.x <= channels) {
      entries_[place] = staged()[place] = static_cast<T>(threadIdx.x < channels ? value : dt);
    }
    if (threadIdx.x < count_ + defers) {
      const float delta = step_size(params_.step_size, (threadIdx.x < count_ ? static_cast<float>(dt_) : dt) + bias);
      steps[threadIdx.x] = {delta, ptx::exp2(rate * delta)};
    }
    ptx::wait_copies<0>();
  }

  // Applies the entries to the state.
  __device__ __forceinline__ void replay(StatePart<float>& state, const float2* steps) const {
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      Columns<T, StatePart<float>::kPiece> columns;
      columns.load({staged() + i * width_}, params_.p, 1, params_.n, params_.thread_group_bits);
      float B[kStateColumns];
      columns.to(B);
      state.update(steps[i].y, steps[i].x * x(i, state), B);
    }
  }

  // The output of a step that defers, which leaves the state as it is. The whole block must call it.
  __device__ __forceinline__ float output(const StatePart<float>& state, float2* steps, float* C) const {
#pragma unroll 1
    for (int i = threadIdx.x / 32; i <= count_; i += blockDim.x / 32) {  // each warp takes an entry's B . C
      const T* B = staged() + i * width_ + params_.p;
      float score = 0.f;
#pragma unroll 1
      for (int c = threadIdx.x % 32; c < params_.n; c += 32) score = fmaf(static_cast<float>(B[c]), C[c], score);
      score = warp_sum(score);
      if (threadIdx.x % 32 == 0) steps[i].x *= score;
    }
    Columns<float, StatePart<float>::kPiece> columns;
    columns.load({C}, 0, 1, params_.n, params_.thread_group_bits);
    float own_C[kStateColumns];
    columns.to(own_C);
    float y = state.dot(own_C);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i <= count_; ++i) y = fmaf(steps[i].x, x(i, state), steps[i].y * y);
    return y;
  }

 private:
  // An entry's input for this thread's row. The rows past p are never stored.
  __device__ __forceinline__ float x(int entry, const StatePart<float>& state) const {
    return static_cast<float>(staged()[entry * width_ + min(state.own_row(), params_.p - 1)]);
  }

  __device__ __forceinline__ static T* staged() { return reinterpret_cast<T*>(shared_memory()); }

  const StepParams& params_;
  const int width_, count_;
  T* const entries_;
  T dt_ = {};  // of the entry with this thread's number
};

}  // namespace jax_ssm::mixer
