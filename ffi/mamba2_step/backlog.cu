// One token of a Mamba-2 layer's convolution and scan, for many rows, without writing the state at every step.
//
// At a large batch a step's time goes to reading and writing the state. So a step may add its token's convolved x and
// B, its step size and its decay to a backlog, and leave the state unwritten. Its output then comes from the old state
// S and those tokens: S . C, and a term (B . C) dt x for each, with their decays. The step that next writes the state
// applies them to it first. The idea is that of ReplaySSM.
#include <algorithm>

#include "common/ptx/instructions.cuh"
#include "common/ptx/pdl.cuh"
#include "mamba2_step/params.cuh"

namespace jax_ssm::mixer {
namespace {

constexpr int kMaxBacklog = 7;
constexpr int kTaps = 4;
constexpr int kChannels = 4;            // that a thread convolves
constexpr int kStagedBytes = 32 << 10;  // the most of a head's state that waits in shared memory

struct Plan : Params {
  void* entries;       // [sequence, head, capacity, width] of the type of x: x, B, a Step and padding
  int capacity;        // at most kMaxBacklog
  int width;           // p + n + 8, where p and n are multiples of 8
  const int* behind;   // [sequence], the entries that are in use
  const bool* defers;  // [sequence], whether this step adds one and leaves the state unwritten
  int staged_rows;     // of the state: all, or whole passes
};

struct alignas(8) Step {
  float size, decay;
};

// The convolution of a few neighbouring channels, with the same bits as Channel gives.
template <typename T>
class Channels {
 public:
  using Values = Vector<T, kChannels>;
  const int first = threadIdx.x * kChannels;  // among the head's x, B and C

  // Starts the loads of the weights and the window.
  __device__ __forceinline__ Channels(const Plan& plan, int head, int slot)
      : plan_(plan), head_(head), place_(channel_place(plan, head, first)) {
    if (!exist()) return;
    const Source& source = plan.convolution.sources[place_.source];
    if (source.bias) bias_ = load(source.bias, place_.channel);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (tap(i) < 0) continue;
      weights_[i] = load(source.kernel, flat(tap(i), place_.channels, place_.channel));
      if (i < kTaps - 1 && slot >= 0) inputs_[i] = load(plan.convolution.windows, offset(slot, i));
    }
  }

  __device__ __forceinline__ bool exist() const { return first < plan_.p + 2 * plan_.n; }

  // Returns the outputs, or zeros for an empty sequence. It stores the window unless `slot` is kNoRow.
  __device__ __forceinline__ Values advance(const Sequence& sequence, int token, int slot) {
    const Floats& tokens = plan_.convolution.sources[place_.source].tokens;
    inputs_[kTaps - 1] = load(tokens, flat(token, place_.channels, place_.channel));
    const float blanks[] = {sequence.blank(), sequence.blank(), sequence.blank(), sequence.blank()};
    float sums[kChannels];
    bias_.to(sums);
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      if (tap(i) < 0) continue;
      if (i < kTaps - 1 && sequence.read < 0) inputs_[i] = Values::from(blanks);
      float weights[kChannels], inputs[kChannels];
      weights_[i].to(weights);
      inputs_[i].to(inputs);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums[c] = fmaf(weights[c], inputs[c], sums[c]);
    }
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i) {
      const Values kept = sequence.length ? Values{inputs_[i + 1]} : Values{inputs_[i]};
      if (slot >= 0 && tap(i) >= 0) kept.store(static_cast<T*>(plan_.convolution.windows.data) + offset(slot, i));
    }
#pragma unroll
    for (float& sum : sums) sum = sequence.length ? silu(sum) : 0.f;
    return Values::from(sums);
  }

 private:
  __device__ __forceinline__ static Values load(const Floats& array, int64_t i) {
    return Values::load(static_cast<const T*>(array.data) + i);
  }
  __device__ __forceinline__ int tap(int i) const { return i - (kTaps - plan_.convolution.width); }
  __device__ __forceinline__ int64_t offset(int slot, int i) const {
    return window_offset(plan_, plan_.convolution, slot, tap(i), head_, first);
  }

  const Plan& plan_;
  const int head_;
  const ChannelPlace place_;
  Values bias_ = {}, weights_[kTaps] = {}, inputs_[kTaps] = {};
};

// The block starts to copy `count` elements, a whole number of vectors, and closes a group of copies.
template <typename T>
__device__ __forceinline__ void stage(T* shared, const T* global, int count) {
  constexpr int kVector = Vector<T>::kSize;
#pragma unroll 4
  for (int i = threadIdx.x * kVector; i < count; i += blockDim.x * kVector) ptx::copy_async(shared + i, global + i);
  ptx::commit_copies();
}

// A thread's columns of a row of `n` elements in shared memory.
template <typename T>
__device__ __forceinline__ void load_columns(const Plan& plan, T* row, float* values) {
  Columns<T, StatePart<float>::kPiece> columns;
  columns.load({row}, 0, 1, plan.n, plan.thread_group_bits);
  columns.to(values);
}

// Grid: a block for each head of each sequence.
// Warps: all alike. While the state is on its way, the first threads convolve four channels each, which makes the
//   token one more entry, and then each warp takes some entries' B . C. Last, the block goes over the state in passes.
// Shared memory: the state's first rows, the entries, C, and each entry's dt (B . C).
//
// The blocks are small and hold their loads in shared memory, so that a multiprocessor has many in flight.
template <typename T>
__global__ void __launch_bounds__(256, 3) mamba2_step_backlog(const __grid_constant__ Plan plan) {
  const int p = plan.p, n = plan.n, width = plan.width;
  float* staged = reinterpret_cast<float*>(shared_memory());
  T* entries = reinterpret_cast<T*>(staged + plan.staged_rows * n);
  T* C = entries + (plan.capacity + 1) * width;
  float* scores = reinterpret_cast<float*>(C + n);
  const auto step = [&](T* list, int i) -> Step& { return *reinterpret_cast<Step*>(list + i * width + p + n); };

  const int index = blockIdx.x / plan.by_heads, head = blockIdx.x - index * plan.heads;
  const Sequences sequences = plan.sequences.known<Steps::kOne>();
  const int behind = min(max(plan.behind[index], 0), plan.capacity);
  const bool may_defer = plan.defers[index];
  const Sequence sequence = sequences.at(index);
  const int count = sequence.read < 0 ? 0 : behind;
  const bool defers = may_defer && count < plan.capacity && sequence.read == sequence.write;
  const int slot = sequences.write_each && sequence.length ? sequences.write_after(index) : sequence.write;
  if (plan.pdl.launches_dependents) ptx::pdl_launch_dependents();

  Channels<T> channels(plan, head, sequence.read);
  const auto A_log = Element<float>::load(plan.A_log, head);
  const auto dt_bias = Element<float>::load(plan.dt_bias, head, bool{plan.dt_bias});
  T* stored_entries = static_cast<T*>(plan.entries) + flat(blockIdx.x, plan.capacity * width, 0);
  float* stored_state =
      static_cast<float*>(plan.initial.data) + flat(max(sequence.read, 0), plan.heads * p * n, head * p * n);
  stage(entries, stored_entries, count * width);
  stage(staged, stored_state, sequence.read < 0 ? 0 : plan.staged_rows * n);
  if (threadIdx.x == 0 && sequence.read >= 0 && plan.staged_rows < p) {
    ptx::prefetch_bulk(stored_state + plan.staged_rows * n, (p - plan.staged_rows) * n * sizeof(float));
  }
  if (plan.pdl.starts_early) ptx::pdl_wait();

  // An empty sequence's entry changes nothing.
  if (channels.exist()) {
    const auto values = channels.advance(sequence, index, slot);
    const int place = count * width + channels.first;
    values.store(channels.first < p + n ? entries + place : C + (channels.first - p - n));
    if (defers && channels.first < p + n) values.store(stored_entries + place);
  }
  if (threadIdx.x == blockDim.x - 1) {
    const float dt = Element<T>::load(plan.dt, blockIdx.x).value(plan.dt) + dt_bias.element;
    const float size = step_size(plan.step_size, dt), rate = -kLog2E * expf(A_log.element);
    const Step newest = sequence.length ? Step{size, ptx::exp2(rate * size)} : Step{0.f, 1.f};
    step(entries, count) = newest;
    if (defers) step(stored_entries, count) = newest;
  }
  ptx::wait_copies<1>();
  __syncthreads();

  float own_C[kStateColumns], B[kStateColumns];
  load_columns(plan, C, own_C);
  const int thread_groups = blockDim.x >> plan.thread_group_bits;
#pragma unroll 1
  for (int first = 0; defers && first <= count; first += thread_groups) {
    const int i = first + (threadIdx.x >> plan.thread_group_bits);
    load_columns(plan, entries + min(i, count) * width + p, B);
    float score = 0.f;
#pragma unroll
    for (int c = 0; c < kStateColumns; ++c) score = fmaf(B[c], own_C[c], score);
    score = thread_group_total<1>(score, plan.thread_group_bits);
    if (i <= count && thread_group_lane(plan.thread_group_bits) == 0) scores[i] = step(entries, i).size * score;
  }
  ptx::wait_copies<0>();
  __syncthreads();

#pragma unroll 1
  for (int first_row = 0; first_row < p; first_row += thread_groups * kStateRows) {
    StatePart<float> state(plan, head, first_row);
    const int row = state.own_row();
    const auto D = plan.skip_weight<float>(head, row);
    const auto x = [&](int i) { return static_cast<float>(entries[i * width + min(row, p - 1)]); };
    state.start(state.fetch(sequence, first_row < plan.staged_rows ? staged : stored_state));
    if (!defers) {
#pragma unroll 1
      for (int i = 0; i <= count; ++i) {
        load_columns(plan, entries + i * width + p, B);
        state.update(step(entries, i).decay, step(entries, i).size * x(i), B);
      }
      state.store(slot);
    }
    float y = state.dot(own_C);
#pragma unroll 1
    for (int i = 0; defers && i <= count; ++i) y = fmaf(scores[i], x(i), step(entries, i).decay * y);
    if (plan.D) y = fmaf(D.element, x(count), y);
    if (state.writes_output()) Element<T>::store(plan.y, plan.place(index, head, row), sequence.length ? y : 0.f);
  }
}

}  // namespace

bool serve_with_backlog(const Params& params, bool usual_types, const Call& call) {
  const Buffer entries = call.result("backlog");
  const Convolution& convolution = params.convolution;
  if (!entries || !usual_types || !is_common(params, convolution) || params.final.dtype != DType::kFloat32)
    return false;
  if (entries.dim(2) > kMaxBacklog) throw std::invalid_argument("mamba2_step: the backlog has more than 7 entries");
  bool aligned = start_aligned(kChannels, params.final, convolution.windows);
  for (const Source& each : convolution.sources)
    aligned &= start_aligned(kChannels, each.tokens, each.kernel, each.bias);
  if (!aligned) throw std::invalid_argument("mamba2_step: an operand is not aligned to 16 bytes");

  const int threads = params.p + 2 * params.n <= 128 * kChannels ? 128 : 256;
  const int pass = (threads >> params.thread_group_bits) * kStateRows, row_bytes = params.n * sizeof(float);
  const Plan plan = {params,
                     entries.vectors(),
                     entries.dim(2),
                     entries.dim(3),
                     call.operand("behind").as<const int>(),
                     call.operand("defers").as<const bool>(),
                     std::min(params.p, kStagedBytes / row_bytes / pass * pass)};
  dispatch(params.x.dtype, [&]<typename T>(T) {
    const int tokens = plan.capacity + 1;
    const int rest = (tokens * plan.width + plan.n) * sizeof(T) + tokens * sizeof(float);
    launch(mamba2_step_backlog<T>,
           {.blocks = int64_t{plan.sequences.count()} * plan.heads,
            .threads = threads,
            .shared_bytes = plan.staged_rows * row_bytes + rest,
            .starts_early = plan.pdl.starts_early},
           call.device, plan);
  });
  return true;
}

}  // namespace jax_ssm::mixer
