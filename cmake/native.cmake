# What the backends have in common.
include(CheckLanguage)

# Ends the calling file. The plugin is installed all the same, and runs on Triton.
macro(ferrule_go_without_native cause)
  message(WARNING "The native kernels are left out: ${cause}.")
  return()
endmacro()

# Looks on the PATH, and then in the toolkit that the environment names, or else in the usual one.
macro(ferrule_enable_language language toolkit_variable usual_toolkit)
  if(DEFINED ENV{${toolkit_variable}})
    set(ENV{PATH} "$ENV{PATH}:$ENV{${toolkit_variable}}/bin")
  else()
    set(ENV{PATH} "$ENV{PATH}:${usual_toolkit}/bin")
  endif()
  foreach(each CXX ${language})
    check_language(${each})
    if(NOT CMAKE_${each}_COMPILER)
      ferrule_go_without_native("no working ${each} compiler was found")
    endif()
    enable_language(${each})
  endforeach()
endmacro()

# Adds the target `package`, which is installed as `package._native`.
macro(ferrule_add_native package)
  find_package(Python COMPONENTS Interpreter Development.Module)
  if(NOT Python_FOUND)
    ferrule_go_without_native("Python's headers are not installed")
  endif()
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(${package} NO_EXTRAS ${ARGN})
  set_target_properties(${package} PROPERTIES
    OUTPUT_NAME _native
    LIBRARY_OUTPUT_DIRECTORY ${package}
    CXX_STANDARD 17
    CUDA_STANDARD 17
    HIP_STANDARD 17)
  install(TARGETS ${package} LIBRARY DESTINATION ${package})
endmacro()
