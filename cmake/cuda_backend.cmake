# The CUDA back end: host code, and device code embedded as text for NVRTC.

include(${CMAKE_CURRENT_LIST_DIR}/cuda_headers.cmake)

file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS src/cuda/*.cpp)
file(GLOB_RECURSE device_headers CONFIGURE_DEPENDS
  src/rules/*.h src/cuda/*.cuh src/cuda/element.h src/cuda/params.h src/cuda/passes.h
  src/cuda/balance.h)

set(embedded_source ${PROJECT_BINARY_DIR}/embedded_headers.cpp)
add_custom_command(
  OUTPUT ${embedded_source}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DHEADERS=${device_headers}"
          -DOUTPUT=${embedded_source} -P ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  DEPENDS ${device_headers} ${CMAKE_CURRENT_LIST_DIR}/embed.cmake
  COMMENT "Embedding the device headers"
  VERBATIM)

set_source_files_properties(${embedded_source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_sources(ioattn PRIVATE ${cuda_sources} ${embedded_source})
target_compile_definitions(ioattn PRIVATE IOATTN_WITH_CUDA=1)
target_link_libraries(ioattn PRIVATE $<BUILD_INTERFACE:ioattn_cuda_headers>)
