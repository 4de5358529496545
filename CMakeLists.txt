# The native modules. A plugin's pyproject.toml turns on its own backend.
cmake_minimum_required(VERSION 3.25)
project(ferrule LANGUAGES NONE)

option(FERRULE_CUDA "Build ferrule_cuda._native with nvcc")
option(FERRULE_ROCM "Build ferrule_rocm._native with HIP")

include(cmake/architectures.cmake)
include(cmake/native.cmake)

if(FERRULE_CUDA)
  include(cmake/cuda.cmake)
endif()
if(FERRULE_ROCM)
  include(cmake/rocm.cmake)
endif()
