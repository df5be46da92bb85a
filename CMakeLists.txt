cmake_minimum_required(VERSION 3.18)
project(stanchion LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

file(GLOB kernel_sources CONFIGURE_DEPENDS csrc/kernels/*.cpp csrc/bindings/*.cpp)

# One whole module per instruction set. Were they linked together, the linker could keep an
# AVX-512 copy of a standard-library template and hand it to the portable build.
function(add_kernels isa)
  nanobind_add_module(_${isa} NOMINSIZE ${kernel_sources})
  target_include_directories(_${isa} PRIVATE csrc/kernels)
  string(TOUPPER ${isa} upper)
  target_compile_definitions(_${isa} PRIVATE STANCHION_ISA=${isa} STANCHION_${upper})
  # Contraction would fuse a multiply and an add in some loops and not in others.
  target_compile_options(_${isa} PRIVATE -O3 -ffp-contract=off -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_${isa} PRIVATE Threads::Threads)
  install(TARGETS _${isa} LIBRARY DESTINATION stanchion/backends/native)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()
