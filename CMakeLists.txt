# Builds the extension jax_ssm._kernels from everything in ffi/. pip runs this, and so does tools/build.py.
cmake_minimum_required(VERSION 3.31...4.1)
project(jax_ssm LANGUAGES CXX)

set(JAX_SSM_ARCHITECTURES "$ENV{JAX_SSM_ARCHITECTURES}" CACHE STRING
    "Cards to compile for, such as 80,90a,100,120. By default 80, 90a and any card that is present")
set(JAX_SSM_FAMILIES "*" CACHE STRING "The folders of ffi/ to compile, besides common")

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})

# Sets `variable` to a path among Python's packages, or to nothing if no package has it.
function(find_in_packages variable path)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "import os, sys; print(next(filter(os.path.exists, (p + '/${path}' for p in sys.path if p)), ''))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

find_in_packages(xla_headers jaxlib/include)
find_in_packages(nanobind_ROOT nanobind/cmake)
if(NOT xla_headers OR NOT nanobind_ROOT)
  message(FATAL_ERROR "The build needs jaxlib and nanobind. Install them for ${Python_EXECUTABLE}.")
endif()
find_package(nanobind CONFIG REQUIRED)

# The compiler is the one that CUDACXX names, or else that of NVIDIA's wheels, or else the system's.
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  find_in_packages(wheel_nvcc nvidia/cu13/bin/nvcc)
  find_program(CMAKE_CUDA_COMPILER NAMES ${wheel_nvcc} nvcc PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(CMAKE_CUDA_COMPILER MATCHES "^(.*/nvidia/cu13)/bin/nvcc$")
  # The wheels have lib/ where nvcc expects lib64/.
  set(CMAKE_CUDA_FLAGS_INIT "-L\"${CMAKE_MATCH_1}/lib\"")
  link_directories("${CMAKE_MATCH_1}/lib")
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

string(REPLACE "," ";" architectures "${JAX_SSM_ARCHITECTURES}")
if(NOT architectures)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9][0-9]\\.[0-9]" cards "${cards}")  # those past Hopper; sm_80 code runs on all of 8.x
  set(architectures 80 90a)
  foreach(card IN LISTS cards)
    string(REPLACE "." "" card "${card}")
    if(known MATCHES "sm_${card}")
      list(APPEND architectures ${card})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES architectures)
endif()
message(STATUS "Compiling for ${architectures} with ${CMAKE_CUDA_COMPILER}")

# The compiler runs twice at most: for Hopper, and for the portable PTX, from which all other cards' code is assembled.
set(targets "")
foreach(architecture IN LISTS architectures)
  if(architecture MATCHES "^90a?$")
    list(APPEND targets -gencode=arch=compute_90a,code=sm_90a)
    add_compile_definitions($<$<COMPILE_LANGUAGE:CXX>:JAX_SSM_BUILT_FOR_HOPPER>)
  else()
    list(APPEND targets -gencode=arch=compute_80,code=sm_${architecture} -gencode=arch=compute_80,code=compute_80)
  endif()
endforeach()

list(TRANSFORM JAX_SSM_FAMILIES PREPEND ffi/ OUTPUT_VARIABLE folders)
list(TRANSFORM folders PREPEND "${CMAKE_CURRENT_SOURCE_DIR}/")
list(TRANSFORM folders APPEND /*.c[cu])
file(GLOB sources CONFIGURE_DEPENDS ffi/common/*.c[cu] ${folders})
list(REMOVE_DUPLICATES sources)

# nvcc spends seconds on any file's headers, so under pip the n-th files of all folders are compiled as one. Two of one
# folder cannot be, since they may give their private things the same names. The first units have the most files, and
# must start first for the cores to end together, which CMake's own unity build does not ensure. A development build
# compiles each file apart, so that an edit recompiles only what it touches.
if(SKBUILD)
  set(units "")
  foreach(source IN LISTS sources)
    string(REGEX MATCH "([^/]+)/[^/]+\\.(c[cu])$" match "${source}")
    math(EXPR seen_${CMAKE_MATCH_1}_${CMAKE_MATCH_2} "${seen_${CMAKE_MATCH_1}_${CMAKE_MATCH_2}} + 1")
    set(unit unit_${seen_${CMAKE_MATCH_1}_${CMAKE_MATCH_2}}.${CMAKE_MATCH_2})
    string(APPEND text_of_${unit} "#include \"${match}\"\n")
    list(APPEND units ${unit})
  endforeach()
  list(REMOVE_DUPLICATES units)
  list(SORT units COMPARE NATURAL)
  foreach(unit IN LISTS units)
    file(CONFIGURE OUTPUT ${unit} CONTENT "${text_of_${unit}}")
  endforeach()
  list(TRANSFORM units PREPEND "${CMAKE_CURRENT_BINARY_DIR}/" OUTPUT_VARIABLE sources)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Ninja would start more compilers than there are cores, which is slower.
cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
set_property(GLOBAL PROPERTY JOB_POOLS cores=${cores})
set(CMAKE_JOB_POOL_COMPILE cores)

add_library(handlers OBJECT ${sources})
set_target_properties(handlers PROPERTIES
                      POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden)
target_include_directories(handlers PUBLIC ffi)
target_include_directories(handlers SYSTEM PUBLIC "${xla_headers}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set(nvcc_options ${targets} --expt-relaxed-constexpr -Xfatbin=-compress-all)
# A file's two targets compile side by side only where cores would otherwise be idle. Compilers that take turns on one
# core need a fifth to a third more time in all.
if(cores GREATER_EQUAL 4)
  list(APPEND nvcc_options --threads=2)
endif()
# Line tables let profilers and sanitizers show the source. A wheel has no source, and is under half the size without.
if(NOT SKBUILD_STATE STREQUAL "wheel")
  list(APPEND nvcc_options -lineinfo)
endif()
target_compile_options(handlers PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_options}>")

add_compile_options(-O0)  # what follows only runs at import
nanobind_add_module(_kernels STABLE_ABI NB_STATIC NOMINSIZE ffi/module.cc)
list(TRANSFORM architectures REPLACE "[a-z]$" "" OUTPUT_VARIABLE capabilities)
list(REMOVE_DUPLICATES capabilities)
list(JOIN capabilities "," capabilities)
string(REGEX REPLACE "^([0-9]+)\\.([0-9]+).*$" "\\1,\\2" compiler_version "${CMAKE_CUDA_COMPILER_VERSION}")
target_compile_definitions(_kernels PRIVATE
                           JAX_SSM_ARCHITECTURES=${capabilities} JAX_SSM_COMPILER_VERSION=${compiler_version})
target_link_libraries(_kernels PRIVATE handlers)
target_link_options(_kernels PRIVATE LINKER:--exclude-libs,ALL)  # keeps our CUDA runtime apart from JAX's
install(TARGETS _kernels LIBRARY DESTINATION jax_ssm)
