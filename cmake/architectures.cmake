# Turns torch's lists of architectures into CMake's. `supported` is what the compiler prints of its
# own. Entries for which there are no kernels are dropped, since container images list many.

# `requested` is like "8.0 8.6;9.0+PTX" or "Ampere;Hopper".
function(ferrule_cuda_architectures result requested supported)
  if(requested MATCHES "^ *(native|Auto|Common|All)? *$")
    # Code for x.0 runs on every x.y, and the newest one's PTX on whatever comes later.
    string(REGEX MATCHALL "sm_[0-9]+" entries "${supported}")
    list(FILTER entries INCLUDE REGEX "0$")
    list(TRANSFORM entries REPLACE "sm_([0-9]+)0" "\\1.0")
    list(SORT entries COMPARE NATURAL)
    list(TRANSFORM entries APPEND +PTX AT -1)
  else()
    string(REGEX MATCHALL "[^ ,;\t\n]+" entries "${requested}")
    list(FILTER entries EXCLUDE REGEX "^(Kepler|Maxwell|Pascal|Volta|Turing)")
    list(TRANSFORM entries REPLACE "^Ampere\\+Tegra$" "8.7")
    list(TRANSFORM entries REPLACE "^Ampere$" "8.0;8.6+PTX")
    list(TRANSFORM entries REPLACE "^Ada$" "8.9+PTX")
    list(TRANSFORM entries REPLACE "^Hopper$" "9.0+PTX")
    list(TRANSFORM entries REPLACE "^Blackwell\\+Tegra$" "11.0")
    list(TRANSFORM entries REPLACE "^Blackwell$" "10.0;10.3;12.0;12.1+PTX")
  endif()

  set(chosen "")
  foreach(entry IN LISTS entries)
    if(NOT entry MATCHES "^([0-9]+)\\.([0-9])([af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has '${entry}', not one like 8.6, 9.0+PTX or Ada")
    endif()
    set(number ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
    if(number EQUAL 90)
      list(APPEND chosen 90a-real)  # for wgmma; it runs on the same cards
    elseif(number GREATER_EQUAL 80)
      list(APPEND chosen ${number}${CMAKE_MATCH_3}-real)
    endif()
    if(number GREATER_EQUAL 80 AND CMAKE_MATCH_4)
      list(APPEND chosen ${number}-virtual)  # with a suffix, no later card could use it
    endif()
  endforeach()
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# `requested` is like "gfx90a:xnack-;gfx942".
function(ferrule_hip_architectures result requested supported)
  if(requested MATCHES "^ *$")
    set(requested "${supported}")
  endif()
  string(REGEX MATCHALL "[^ ,;\t\n]+" chosen "${requested}")
  list(FILTER chosen INCLUDE REGEX "^gfx(90a|942|950)(:|$)")
  list(REMOVE_DUPLICATES chosen)
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()
