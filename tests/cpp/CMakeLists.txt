file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
if(NOT TARGET ioattn_cuda_headers)
  list(FILTER test_sources EXCLUDE REGEX "/tests/cpp/(runtime|cuda)/")
endif()

add_executable(ioattn_tests ${test_sources} ${support_sources})
target_include_directories(ioattn_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(ioattn_tests PRIVATE ioattn GTest::gtest_main OpenMP::OpenMP_CXX
                      Threads::Threads ${CMAKE_DL_LIBS} $<TARGET_NAME_IF_EXISTS:ioattn_cuda_headers>)

# Most of the time goes into compiling. Only the references in support/ need to run fast.
target_precompile_headers(ioattn_tests PRIVATE <gtest/gtest.h> <algorithm> <cmath> <functional>
                          <random>)
# At this level GCC 12 sees overruns in std::string where there are none.
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS "-O1;-Wno-array-bounds")

include(GoogleTest)
gtest_discover_tests(ioattn_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)
