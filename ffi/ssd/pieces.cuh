// Where a sweep's state comes from and goes to.
#pragma once

#include "ssd/chunked.h"

namespace jax_ssm::ssd {

// A sequence's rows of SweepParams::initial and SweepParams::final, or kNoRow.
struct Ends {
  int read, write;
  float blank;  // the start without a row
  bool erase;   // whether zeros are written instead: a state that was reset gets no gradient

  __device__ Ends(const SweepParams& params, const Sequence& sequence, int index)
      : read(!params.initial    ? kNoRow
             : params.backwards ? index
                                : sequence.read),
        write(!params.final      ? kNoRow
              : params.backwards ? index
                                 : sequence.write),
        blank(params.backwards ? 0.f : sequence.blank()),
        erase(params.backwards && sequence.read == kNoRow) {}
};

// The slot of the first piece of a sequence that has several. Such a sequence has at most twice as many pieces as whole
// ones, and whole pieces do not overlap.
__device__ inline int first_slot(const SweepParams& params, int index) {
  const Sequences& sequences = params.sequences;
  const int size = params.pieces.size, row = index / sequences.per_row;
  const int before =
      sequences.first_chunk(index, size) - row * sequences.chunks_per_row(size) - index % sequences.per_row;
  return row * params.pieces.slots_per_row + 2 * before;
}

}  // namespace jax_ssm::ssd
