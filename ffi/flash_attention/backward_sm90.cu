// The kernels of backward.cuh for Hopper, with wgmma and TMA.
#include "flash_attention/backward.cuh"

namespace jax_ssm::flash_attention {

void backward_sm90(const BackwardParams& params, const Device& device) { backward::start<Wgmma>(params, device); }

}  // namespace jax_ssm::flash_attention
