# The extension module ioattn._native._core. It neither includes nor links PyTorch.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT
  OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The generators of `ioattn paper` are built for speed, and the module itself for size.
add_library(ioattn_tasks OBJECT tasks/listops.cpp tasks/pathfinder.cpp tasks/paths.cpp)
set_target_properties(ioattn_tasks PROPERTIES CXX_VISIBILITY_PRESET hidden)

# From Python 3.12 on, one binary serves every later version.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS
                    binding/module.cpp binding/exchange.cpp binding/options.cpp
                    binding/patterns.cpp binding/tasks.cpp binding/warmup.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE ioattn ioattn_tasks OpenMP::OpenMP_CXX)
target_compile_definitions(_core PRIVATE IOATTN_VERSION="${PROJECT_VERSION}")

install(TARGETS _core LIBRARY DESTINATION ioattn/_native COMPONENT python)
