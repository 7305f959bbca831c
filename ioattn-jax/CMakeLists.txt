# XLA's handlers over ioattn's C interface. The wheel holds both libraries side by side.
cmake_minimum_required(VERSION 3.21...3.31)
project(ioattn_jax LANGUAGES CXX)

set(IOATTN_PREFIX "" CACHE PATH "An installed ioattn, whose C library is then not built again")
if(IOATTN_PREFIX)
  find_package(ioattn REQUIRED PATHS ${IOATTN_PREFIX} NO_DEFAULT_PATH)
else()
  # Otherwise the project would build PyTorch's extension in place of the C library.
  set(SKBUILD OFF)
  # The library's copy must not name the directories of this build.
  set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
  add_subdirectory(.. ioattn EXCLUDE_FROM_ALL)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE jaxlib
  OUTPUT_STRIP_TRAILING_WHITESPACE
  COMMAND_ERROR_IS_FATAL ANY)

add_library(ioattn_xla MODULE ffi/handlers.cpp)
target_compile_features(ioattn_xla PRIVATE cxx_std_20)
target_compile_options(ioattn_xla PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_include_directories(ioattn_xla SYSTEM PRIVATE ${jaxlib}/include)
target_link_libraries(ioattn_xla PRIVATE ioattn::c)
set_target_properties(ioattn_xla PROPERTIES
  CXX_SCAN_FOR_MODULES OFF CXX_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN)

install(TARGETS ioattn_xla LIBRARY DESTINATION ioattn_jax)
# A wheel holds no links, so the library itself takes the name that the handlers ask for.
install(PROGRAMS $<TARGET_FILE:ioattn::c> DESTINATION ioattn_jax
        RENAME $<TARGET_SONAME_FILE_NAME:ioattn::c>)
