# Builds the CPU kernels. Without a C++ compiler it builds nothing, and workers use the reference ops.
cmake_minimum_required(VERSION 3.22)
project(tokenloom LANGUAGES NONE)

option(TOKENLOOM_EMULATE "Also build the AVX-512, AMX and NEON paths on SIMDe, so that any x86 CPU with AVX2 can test them" OFF)
option(TOKENLOOM_THIS_CPU "Leave out the instruction sets that this machine lacks" OFF)
set(TOKENLOOM_ONLY "" CACHE STRING "Build only these instruction sets and the portable one, such as avx2; quicker, for work on a kernel")

include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: tokenloom installs without its CPU kernels and will run slowly.")
  return()
endif()
enable_language(CXX)

find_package(Python 3.11 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
  message(WARNING "No Python headers: tokenloom installs without its CPU kernels and will run slowly.")
  return()
endif()
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(native worker/tokenloom_worker/ops/cpu/native)

nanobind_add_module(_native NOMINSIZE
  ${native}/module.cpp ${native}/program.cpp ${native}/experts.cpp ${native}/latent.cpp ${native}/attention_plan.cpp
  ${native}/recurrent.cpp ${native}/pooling.cpp ${native}/scale_search.cpp ${native}/thread_pool.cpp ${native}/dispatch.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-maybe-uninitialized)  # GCC 12 errs on optional arrays
target_link_libraries(_native PRIVATE Threads::Threads)

# Most of these files' compile time goes into the same headers, so they are compiled as one. So is nanobind's library.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${native}/program.cpp ${native}/experts.cpp ${native}/latent.cpp ${native}/recurrent.cpp
  ${native}/pooling.cpp PROPERTIES UNITY_GROUP program)
if(TARGET nanobind-static)  # a free-threaded Python's has another name
  set_target_properties(nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()

# One source, compiled once per instruction set. Contraction is off because a product that the
# compiler fuses in one tile shape and not in another would make answers depend on the batch.
function(add_kernels name)
  if(TOKENLOOM_ONLY AND NOT name IN_LIST TOKENLOOM_ONLY AND NOT name STREQUAL portable)
    return()
  endif()
  string(REGEX MATCH "^amx" unit ${name})
  add_library(${name} OBJECT ${native}/kernels/$<$<BOOL:${unit}>:amx_>table.cpp)
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -Wall -Wextra -Wno-psabi ${ARGN})
  target_compile_definitions(${name} PRIVATE TL_PATH=${name})
  target_compile_definitions(_native PRIVATE TL_HAS_${name})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Sets `result` to whether to build the instruction set for which the compiler defines `macro`.
include(CheckCXXSymbolExists)
function(is_wanted macro result)
  if(TOKENLOOM_THIS_CPU)
    set(CMAKE_REQUIRED_FLAGS -march=native)
    check_cxx_symbol_exists(${macro} "" ${result})
  else()
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()

# A build for a CPU with AVX2 runs the portable path only on request, as tests do. -O1 gives it the same results.
if(TOKENLOOM_THIS_CPU AND NOT TOKENLOOM_EMULATE)
  is_wanted(__AVX2__ has_avx2)
endif()
add_kernels(portable $<$<BOOL:${has_avx2}>:-O1>)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -DTL_NEON)
  add_kernels(neon_dot -DTL_NEON -DTL_NEON_DOT -march=armv8.2-a+dotprod)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 -DTL_AVX2 ${avx2})
  is_wanted(__AVX512BW__ wants_avx512)
  is_wanted(__AVX512VNNI__ wants_vnni)
  is_wanted(__AMX_BF16__ wants_amx)
  if(wants_avx512)
    add_kernels(avx512 -DTL_AVX512 ${avx512})
  endif()
  if(wants_vnni)
    add_kernels(avx512_vnni -DTL_AVX512 -DTL_VNNI ${avx512} -mavx512vnni)
  endif()
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 knows_amx)
  if(wants_amx AND knows_amx AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_kernels(amx -DTL_AVX512 ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16 -Wno-unused-function)
  endif()

  if(TOKENLOOM_EMULATE)
    find_path(simde_dir simde/x86/avx512.h)
    if(simde_dir)
      include_directories(SYSTEM ${simde_dir})
      add_kernels(avx512_emulated -DTL_AVX512 -DTL_EMULATED ${avx2} -O1)
      add_kernels(avx512_vnni_emulated -DTL_AVX512 -DTL_VNNI -DTL_EMULATED ${avx2} -O1)
      add_kernels(amx_emulated -DTL_AVX512 -DTL_EMULATED ${avx2} -O1 -Wno-unused-function)
      add_kernels(neon_dot_emulated -DTL_NEON -DTL_NEON_DOT -DTL_EMULATED ${avx2} -O1)
    else()
      message(WARNING "SIMDe was not found (Debian: libsimde-dev), so the emulated paths are left out.")
    endif()
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION tokenloom_worker/ops/cpu)
