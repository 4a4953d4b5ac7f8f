cmake_minimum_required(VERSION 3.18)
project(outrider LANGUAGES CXX)

option(OUTRIDER_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_core NOMINSIZE
  csrc/attention.cpp
  csrc/batch.cpp
  csrc/bindings.cpp
  csrc/kernels.cpp
  csrc/kernels_portable.cpp
  csrc/pages.cpp
  csrc/pool.cpp
  csrc/product.cpp
  csrc/program.cpp
  csrc/ranking.cpp
  csrc/scalar.cpp
  csrc/weights.cpp
)
target_link_libraries(_core PRIVATE Threads::Threads)

# The same bits everywhere: a multiplication and an addition fuse only where the code says so.
target_compile_options(_core PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(_core PRIVATE csrc/kernels_avx2.cpp)
  target_compile_definitions(_core PRIVATE OUTRIDER_X86)
  set_source_files_properties(csrc/kernels_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
endif()

if(OUTRIDER_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  target_compile_options(_core PRIVATE ${sanitizers} -O1 -fno-omit-frame-pointer)
  target_link_options(_core PRIVATE ${sanitizers})
endif()

install(TARGETS _core LIBRARY DESTINATION outrider)
