cmake_minimum_required(VERSION 3.18)
project(tunedops_stub LANGUAGES CXX)

set(TORCH_ROOT "" CACHE PATH "A libtorch folder, or Python's torch package: whatever holds include/ and lib/")
option(TUNEDOPS_BUILD_EXAMPLE "Build run_package, which runs an AOTInductor package" ON)

# find_package(Torch) demands the CUDA toolkit of a CUDA build, though nothing here compiles CUDA code.
if(NOT EXISTS "${TORCH_ROOT}/include/torch/library.h")
  message(FATAL_ERROR "Pass -DTORCH_ROOT=<folder>, where <folder>/include/torch/library.h exists. Got '${TORCH_ROOT}'.")
endif()
foreach(name c10 torch_cpu torch)
  set(${name}_library "${TORCH_ROOT}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
endforeach()

add_library(tunedops_torch INTERFACE)
target_include_directories(tunedops_torch SYSTEM INTERFACE "${TORCH_ROOT}/include")
target_compile_features(tunedops_torch INTERFACE cxx_std_20)
target_link_libraries(tunedops_torch INTERFACE "${torch_cpu_library}" "${c10_library}")

add_library(tunedops_stub SHARED
  activations.cpp attention.cpp attention_variants.cpp autocast.cpp checks.cpp layout.cpp matmul.cpp registration.cpp
  scaled.cpp vector.cpp)
target_link_libraries(tunedops_stub PRIVATE tunedops_torch)
# When it optimises, GCC raises a false alarm inside c10::SmallVector.
target_compile_options(tunedops_stub PRIVATE -Wall -Wextra $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# One translation unit, since reading PyTorch's headers is most of the work.
set_target_properties(tunedops_stub PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden INSTALL_RPATH_USE_LINK_PATH ON)
# A program names no symbol of the stub, so the linker would otherwise drop it.
target_link_options(tunedops_stub INTERFACE LINKER:--no-as-needed)
install(TARGETS tunedops_stub)

if(TUNEDOPS_BUILD_EXAMPLE)
  add_executable(run_package example/run_package.cpp)
  # libtorch brings in the CUDA backend, if the build has one. Its own dependencies are found at run time.
  target_link_libraries(run_package PRIVATE tunedops_stub tunedops_torch "${torch_library}")
  target_link_options(run_package PRIVATE LINKER:--allow-shlib-undefined)
endif()
