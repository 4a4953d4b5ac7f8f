cmake_minimum_required(VERSION 3.18)
project(outrider LANGUAGES NONE)

set(needed "Outrider needs a C++ compiler: GCC 11 or Clang 13, or later")
if(WIN32)
  message(FATAL_ERROR " On Windows, install Outrider inside WSL 2: run `wsl --install`.")
endif()
include(CheckLanguage)
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER) # A message that starts with a blank stays on one line.
  message(FATAL_ERROR " ${needed}. Install g++, or on a Mac run `xcode-select --install`.")
endif()
enable_language(CXX)

set(OUTRIDER_SANITIZE "" CACHE STRING "The sanitizers to build with, as -fsanitize takes them")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_core NOMINSIZE
  csrc/bindings.cpp
  csrc/executor/batch.cpp
  csrc/executor/buffer.cpp
  csrc/executor/pages.cpp
  csrc/executor/placement.cpp
  csrc/executor/pool.cpp
  csrc/executor/program.cpp
  csrc/executor/recurrent_state.cpp
  csrc/formats/matrix.cpp
  csrc/kernels/kernels.cpp
  csrc/kernels/portable.cpp
  csrc/ops/attention.cpp
  csrc/ops/experts.cpp
  csrc/ops/product.cpp
  csrc/ops/ranking.cpp
  csrc/ops/recurrence.cpp
  csrc/ops/rows.cpp
  csrc/ops/span.cpp
  csrc/ops/truncation.cpp
  csrc/scalar.cpp
)
target_include_directories(_core PRIVATE csrc)
target_link_libraries(_core PRIVATE Threads::Threads)

# The same bits everywhere: a multiplication and an addition fuse only where the code says so.
target_compile_options(_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

# Only a kernel set's own file is compiled for its instructions. One is chosen at run time.
function(add_kernel_set name)
  target_sources(_core PRIVATE csrc/kernels/${name}.cpp)
  set_source_files_properties(csrc/kernels/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor "${CMAKE_OSX_ARCHITECTURES}")
endif()
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag("-mavxvnni -mamx-int8" knows_all_kernel_sets)
  if(NOT knows_all_kernel_sets)
    message(FATAL_ERROR " ${needed}. ${CMAKE_CXX_COMPILER} is too old; name another with CXX=.")
  endif()
  target_compile_definitions(_core PRIVATE OUTRIDER_X86)
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernel_set(avx2 ${avx2})
  add_kernel_set(avxvnni ${avx2} -mavxvnni)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU) # version 12 warns thousands of times about its own header
    list(APPEND avx512 -Wno-maybe-uninitialized -Wno-uninitialized)
  endif()
  add_kernel_set(avx512bw ${avx512})
  add_kernel_set(avx512 ${avx512} -mavx512vnni)
  add_kernel_set(amx ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
elseif(processor MATCHES "^(aarch64|arm64)$")
  target_compile_definitions(_core PRIVATE OUTRIDER_ARM)
  add_kernel_set(neon -march=armv8.2-a+dotprod)
  add_kernel_set(i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

if(OUTRIDER_SANITIZE)
  set(sanitizers -fsanitize=${OUTRIDER_SANITIZE} -fno-sanitize-recover=all)
  target_compile_options(_core PRIVATE ${sanitizers} -O1 -fno-omit-frame-pointer)
  target_link_options(_core PRIVATE ${sanitizers})
endif()

install(TARGETS _core LIBRARY DESTINATION outrider)
