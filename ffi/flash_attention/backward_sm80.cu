// The kernels of backward.cuh for any card, with mma.sync and cp.async.
#include "flash_attention/backward.cuh"

namespace jax_ssm::flash_attention {

void backward_sm80(const BackwardParams& params, const Device& device) { backward::start<MmaSync>(params, device); }

}  // namespace jax_ssm::flash_attention
