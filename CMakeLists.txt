# The layers that do not know torch, and their tests. setup.py builds the Python package.
# scripts/native-check runs this in each of its configurations.
cmake_minimum_required(VERSION 3.18)
project(voxloss LANGUAGES CXX)

option(VOXLOSS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(VOXLOSS_WERROR "Make warnings errors" OFF)
set(VOXLOSS_OPTIMIZE -O3 CACHE STRING "Optimisation of the CPU kernels")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include_directories(csrc)
add_compile_options(-O1 -Wall -Wextra -ffp-contract=fast -fno-trapping-math -fno-math-errno)
if(VOXLOSS_WERROR)
  add_compile_options(-Werror)
endif()
if(VOXLOSS_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -g1)
  add_link_options(${sanitizers})
endif()

# ---- The CPU kernels. Each file chooses its instruction set with a pragma.

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
add_library(voxloss_cpu STATIC ${cpu_sources})
target_compile_options(voxloss_cpu PRIVATE ${VOXLOSS_OPTIMIZE})

# ---- Back ends for tests. Each exports voxloss_test_backend().

# Dropping unused sections drops the list of the other instruction sets, which then need no compiling.
add_library(voxloss_wide MODULE tests/native/avx512_on_avx2.cpp csrc/cpu/backend.cpp)
target_compile_options(voxloss_wide PRIVATE -ffunction-sections -fdata-sections)
target_link_options(voxloss_wide PRIVATE -Wl,--gc-sections)

add_library(emulator STATIC
  tests/emulator/fiber.cpp tests/emulator/memory.cpp tests/emulator/scheduler.cpp)
target_include_directories(emulator BEFORE PUBLIC tests/emulator)
# Fibers switch stacks behind the back of a hardware shadow stack.
target_compile_options(emulator PRIVATE -O2 $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
set_source_files_properties(${cuda_sources} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
add_library(voxloss_emulated MODULE ${cuda_sources} tests/emulator/emulated_backend.cpp)
target_include_directories(voxloss_emulated BEFORE PRIVATE tests/emulator)
target_link_libraries(voxloss_emulated PRIVATE emulator)

# ---- Tests

enable_testing()
set(VOXLOSS_PROBLEMS 2000 CACHE STRING "Random problems for each back end")

add_library(test_problems STATIC tests/native/oracle.cpp tests/native/random_problem.cpp)
add_executable(backends_test tests/native/backends_test.cpp)
target_link_libraries(backends_test PRIVATE test_problems voxloss_cpu ${CMAKE_DL_LIBS})
