// The scheduler. It always runs the first thread that can run, counting from the lowest in even blocks and from the
// highest in odd ones. So one warp gets as far ahead of the others as the barriers allow, and a missing one shows.
#include "emulator/threads.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cfenv>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <utility>

#include "block_memory.h"
#include "faults.h"
#include "fiber.h"

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace emulator {
namespace {

constexpr int kMostThreads = 1024, kMostWarps = kMostThreads / 32, kBarriers = 16;
constexpr int kMostIdleRounds = 100'000;

struct Meeting {
  uint32_t mask, arrived;
  bool may_have_exited;
  Action action;
};

struct Warp {
  uint32_t alive, runnable, asleep;
  int meeting_count;
  Meeting meetings[32];
};

struct Barrier {
  int expected;  // 0 for all that are alive
  Votes votes;
  uint32_t waiting[kMostWarps];
};

struct GroupMeeting {
  int arrived;
  Action action;
};

struct Block {
  Warp warps[kMostWarps];
  Barrier barriers[kBarriers];
  GroupMeeting groups[kMostWarps / 4];
  uint32_t runnable_warps;
  int alive, idle_rounds;
  bool deadlocked;
} block;

struct Thread {
  void* stack;
  Votes votes;  // of the barrier that it last passed
} threads[kMostThreads];

void* deposits[kMostThreads];
void* host_stack;
Action kernel;
std::optional<std::string> failure;

int warp_count() { return (blockDim.x + 31) / 32; }
int first_of(uint32_t set) { return blockIdx.x % 2 ? 31 - std::countl_zero(set) : std::countr_zero(set); }
uint32_t my_lane() { return 1u << threadIdx.x % 32; }
Warp& my_warp() { return block.warps[threadIdx.x / 32]; }

char* stack_top(int thread) {
  constexpr size_t kStack = 256 * 1024, kPage = 4096;
  static char* const stacks = [] {
    void* mapping = mmap(nullptr, kMostThreads * kStack, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    for (int i = 0; i < kMostThreads; ++i) mprotect(static_cast<char*>(mapping) + i * kStack, kPage, PROT_NONE);
    return static_cast<char*>(mapping);
  }();
  return stacks + (thread + 1) * kStack - thread % 32 * 1088;  // staggered, to spread a warp over the cache's sets
}

void wake(int warp, uint32_t lanes) {
  block.warps[warp].runnable |= lanes;
  if (lanes) block.runnable_warps |= 1u << warp;
}

void stop_running() {
  if (!(my_warp().runnable &= ~my_lane())) block.runnable_warps &= ~(1u << threadIdx.x / 32);
}

// With no thread left to run, wakes the sleepers, or else one that waits, so that it can report the deadlock.
void break_standstill() {
  for (int w = 0; w < warp_count(); ++w) wake(w, std::exchange(block.warps[w].asleep, 0));
  if (block.runnable_warps && ++block.idle_rounds < kMostIdleRounds) return;
  block.deadlocked = true;
  for (int w = 0; w < warp_count() && !block.runnable_warps; ++w) wake(w, block.warps[w].alive);
}

void run_next(void** from) {
  if (!block.runnable_warps) break_standstill();
  const int warp = first_of(block.runnable_warps);
  threadIdx.x = 32 * warp + first_of(block.warps[warp].runnable);
  if (from != &threads[threadIdx.x].stack) switch_stack(from, threads[threadIdx.x].stack);
}

void wait_for(const char* what) {
  run_next(&threads[threadIdx.x].stack);
  if (block.deadlocked) fail(std::string("deadlock: it waits for ") + what + " that the other threads never reach");
}

void finish_if_complete(Meeting& meeting) {
  Warp& warp = my_warp();
  if (meeting.arrived != (meeting.may_have_exited ? meeting.mask & warp.alive : meeting.mask)) return;
  void* const* lanes = deposits + threadIdx.x / 32 * 32;
  void* some[32];
  if (meeting.arrived != ~0u) {
    for (int i = 0; i < 32; ++i) some[i] = meeting.arrived >> i & 1 ? lanes[i] : nullptr;
    lanes = some;
  }
  meeting.action.run(meeting.action.closure, lanes);
  wake(threadIdx.x / 32, meeting.arrived);
  meeting = warp.meetings[--warp.meeting_count];
}

void open_if_complete(Barrier& barrier) {
  if (barrier.votes.all == 0 || barrier.votes.all < (barrier.expected ? barrier.expected : block.alive)) return;
  for (int w = 0; w < warp_count(); ++w) {
    for (uint32_t lanes = barrier.waiting[w]; lanes; lanes &= lanes - 1) {
      threads[32 * w + std::countr_zero(lanes)].votes = barrier.votes;
    }
    wake(w, barrier.waiting[w]);
  }
  barrier = {};
}

Barrier& count_at_barrier(int id, int expected, bool vote) {
  if (id < 0 || id >= kBarriers || expected % 32) fail("a barrier has an id below 16, and counts whole warps");
  Barrier& barrier = block.barriers[id];
  if (barrier.votes.all && barrier.expected != expected) fail("threads disagree on how many a barrier waits for");
  barrier.expected = expected;
  barrier.votes = {barrier.votes.yes + vote, barrier.votes.all + 1};
  return barrier;
}

void thread_main() {
  kernel.run(kernel.closure, nullptr);
  stop_running();
  Warp& warp = my_warp();
  warp.alive &= ~my_lane();
  void* finished;
  if (--block.alive == 0) switch_stack(&finished, host_stack);
  for (int i = warp.meeting_count - 1; i >= 0; --i) finish_if_complete(warp.meetings[i]);
  open_if_complete(block.barriers[0]);
  run_next(&finished);
}

void run_block() {
  block = {};
  block.alive = blockDim.x;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    threads[i].stack = new_stack(stack_top(i), thread_main);
    block.warps[i / 32].alive |= 1u << i % 32;
    wake(i / 32, 1u << i % 32);
  }
  run_next(&host_stack);
}

// XLA's threads flush subnormal numbers to zero, and a GPU does not.
struct KeepSubnormals {
  KeepSubnormals() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
  ~KeepSubnormals() { std::fesetenv(&saved); }
  std::fenv_t saved;
};

}  // namespace

void run_grid(Action thread, int blocks, int thread_count, int shared_bytes, const void* module_tls) {
  if (blocks < 0 || shared_bytes < 0) throw std::invalid_argument("a launch has a negative size");
  if (thread_count < 1 || thread_count > kMostThreads) {
    throw std::invalid_argument("a block has 1 to 1024 threads, not " + std::to_string(thread_count));
  }
  kernel = thread;
  gridDim = dim3(blocks);
  blockDim = dim3(thread_count);
  failure.reset();
  BlockMemory memory(shared_bytes, module_tls);
  const KeepSubnormals keep_subnormals;
  const CatchFaults catch_faults;
  const bool reversed = std::getenv("JAX_SSM_EMULATED_REVERSE_BLOCKS") != nullptr;
  for (int i = 0; i < blocks && !failure; ++i) {
    blockIdx.x = reversed ? blocks - 1 - i : i;
    memory.start_block();
    run_block();
  }
  host_stack = nullptr;
  if (failure) throw std::runtime_error(*failure);
  memory.dynamic.require_intact();
}

void fail(const std::string& message) {
  if (!host_stack) throw std::runtime_error(message);
  failure = "thread " + std::to_string(threadIdx.x) + " of block " + std::to_string(blockIdx.x) + ": " + message +
            source_lines();
  void* abandoned;
  switch_stack(&abandoned, host_stack);
  __builtin_unreachable();
}

void meet_lanes(uint32_t mask, bool may_have_exited, void* deposit, Action action) {
  if (!(mask & my_lane())) fail("a lane is missing from its own mask");
  Warp& warp = my_warp();
  Meeting* const end = warp.meetings + warp.meeting_count;
  Meeting* meeting = warp.meetings;
  while (meeting != end && (meeting->mask != mask || meeting->action.run != action.run)) ++meeting;
  if (meeting == end) warp.meetings[warp.meeting_count++] = {mask, 0, may_have_exited, action};
  meeting->arrived |= my_lane();
  deposits[threadIdx.x] = deposit;
  stop_running();
  finish_if_complete(*meeting);
  wait_for("a warp-wide instruction");
}

void meet_four_warps(void* deposit, Action action) {
  const int index = threadIdx.x / 128;
  GroupMeeting& group = block.groups[index];
  if (group.arrived && group.action.run != action.run) fail("the threads of a warpgroup are at different instructions");
  group.action = action;
  deposits[threadIdx.x] = deposit;
  stop_running();
  if (++group.arrived == 128) {
    action.run(action.closure, deposits + 128 * index);
    group.arrived = 0;
    for (int w = 0; w < 4; ++w) wake(4 * index + w, ~0u);
  }
  wait_for("a warpgroup's instruction");
}

void arrive_at_barrier(int id, int expected) { open_if_complete(count_at_barrier(id, expected, false)); }

Votes wait_at_barrier(int id, int expected, bool vote) {
  Barrier& barrier = count_at_barrier(id, expected, vote);
  barrier.waiting[threadIdx.x / 32] |= my_lane();
  stop_running();
  open_if_complete(barrier);
  wait_for("a barrier");
  return threads[threadIdx.x].votes;
}

void sleep() {
  my_warp().asleep |= my_lane();
  stop_running();
  wait_for("a write to memory");
}

}  // namespace emulator
