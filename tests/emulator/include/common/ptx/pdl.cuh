// Stands in for ffi/common/ptx/pdl.cuh. Here a kernel starts only when the previous one has ended.
#pragma once

namespace jax_ssm::ptx {

inline void pdl_wait() {}
inline void pdl_launch_dependents() {}

}  // namespace jax_ssm::ptx
