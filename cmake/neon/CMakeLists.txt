# `make test-neon`: a sample of the CPU tests, in as little time as it can be built and emulated.
cmake_minimum_required(VERSION 3.21...3.31)
project(ioattn_neon LANGUAGES CXX)

# Every option with every dtype, the conversions, the exponential, and what is not finite.
set(sample Combinations.Everything*/neon_* CpuHalves.EveryNumber* CpuHalves.Rounds*/neon_float16
           Cpu.Softcap* Cpu.LoneKey*/neon_float32 EdgeCases.Nan*16 EdgeCases.EmptyRows*)
list(JOIN sample : sample)
set(NEON_TESTS combinations cpu edge_case CACHE STRING "The files of tests/cpp to build")
set(NEON_FILTER ${sample} CACHE STRING "The tests to run")

cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 20)
set(IOATTN_BUILD_CUDA OFF CACHE BOOL "")
add_subdirectory(${root} ioattn EXCLUDE_FROM_ALL)
find_package(OpenMP REQUIRED COMPONENTS CXX)

find_path(GOOGLETEST src/gtest-all.cc PATHS /usr/src/googletest/googletest REQUIRED)
set(googletest ${GOOGLETEST}/src/gtest-all.cc ${GOOGLETEST}/src/gtest_main.cc)
file(GLOB support CONFIGURE_DEPENDS ${root}/tests/cpp/support/*.cpp)
list(TRANSFORM NEON_TESTS REPLACE ".+" ${root}/tests/cpp/\\0_test.cpp OUTPUT_VARIABLE tests)
add_executable(neon_tests ${tests} ${support} ${googletest})
target_include_directories(neon_tests PRIVATE ${root}/tests/cpp ${root}/src ${GOOGLETEST}
                           ${GOOGLETEST}/include)
target_link_libraries(neon_tests PRIVATE ioattn OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

# Only the kernels and the references are optimised.
set(kernels ${root}/src/cpu/isa/neon.cpp)
set(references ${root}/tests/cpp/support/reference.cpp ${root}/tests/cpp/support/array.cpp)
set_property(SOURCE ${kernels} TARGET_DIRECTORY ioattn APPEND PROPERTY COMPILE_OPTIONS -O2)
set_property(SOURCE ${references} APPEND PROPERTY COMPILE_OPTIONS -O1)
target_precompile_headers(ioattn PRIVATE <algorithm> <cmath> <optional> <string> <vector>)
target_precompile_headers(neon_tests PRIVATE <gtest/gtest.h> <random>)
set_source_files_properties(${googletest} ${references} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(${kernels} TARGET_DIRECTORY ioattn
                            PROPERTIES SKIP_PRECOMPILE_HEADERS ON)

# Two halves run side by side.
add_custom_target(check)
foreach(half 0 1)
  add_custom_target(check_${half}
    COMMAND ${CMAKE_COMMAND} -E env GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${half}
            OMP_WAIT_POLICY=passive ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:neon_tests>
            --gtest_brief=1 --gtest_filter=${NEON_FILTER}
    VERBATIM)
  add_dependencies(check check_${half})
endforeach()
