// The Python extension: each handler's entry point, and the facts about the build that decide where they can run.
#include <nanobind/nanobind.h>

#include "common/call.h"

namespace nb = nanobind;

NB_MODULE(_kernels, module) {
  module.def("handlers", [] {
    nb::dict handlers;
    for (const auto& [name, entry] : jax_ssm::entry_points()) {
      handlers[name.c_str()] = nb::capsule(reinterpret_cast<void*>(entry));
    }
    return handlers;
  });

  // (ahead, late), as in jax_ssm::Loads. When a program of several cards hangs, a late load is a suspect.
  module.def("count_loads", [] {
    const jax_ssm::Loads loads = jax_ssm::count_loads();
    return nb::make_tuple(loads.ahead, loads.late);
  });

  // The compute capabilities that the kernels have machine code for, such as [80, 90]. CMakeLists.txt sets the macros.
  module.def("architectures", [] {
    nb::list architectures;
    for (const int architecture : {JAX_SSM_ARCHITECTURES}) architectures.append(architecture);
    return architectures;
  });

  // Both are (major, minor). The driver's is (0, 0) where there is none.
  module.def("compiler_version", [] { return nb::make_tuple(JAX_SSM_COMPILER_VERSION); });
  module.def("driver_version", [] {
    int version = 0;
    cudaDriverGetVersion(&version);
    return nb::make_tuple(version / 1000, version % 1000 / 10);
  });
}
