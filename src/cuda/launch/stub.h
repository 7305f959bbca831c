// The few lines of source that instantiate one kernel from its template.
#pragma once

#include <array>
#include <bit>
#include <string>
#include <type_traits>

#include "cuda/common/passes.h"
#include "cuda/launch/target.h"
#include "cuda/runtime/compiler.h"

namespace ioattn::cuda {

struct Stub {
  std::string header;    ///< The path is relative to cuda/.
  std::string scope;     ///< This namespace holds the function and its arguments.
  std::string function;  ///< The kernel is named ioattn_<function>.
  std::string template_arguments;
  std::string params;  ///< This is the type of the kernel's one parameter.
  int threads = 0;
  /// The kernel may use as many registers as leave room for this many blocks on a multiprocessor.
  /// With 0 the compiler chooses.
  int resident = 0;
  Architecture architecture = {};
  std::string definitions;  ///< They follow the header, in the namespace ioattn::cuda.
};

KernelSource source_of(const Stub& stub);

/// Prints "type{1, 2}". A struct of ints is printed from its bytes, so no field can be left out.
template <class Ints>
  requires std::has_unique_object_representations_v<Ints>
std::string to_source(const char* type, const Ints& value) {
  std::string fields;
  for (const int field : std::bit_cast<std::array<int, sizeof(Ints) / sizeof(int)>>(value))
    fields += (fields.empty() ? "" : ", ") + std::to_string(field);
  return type + ("{" + fields + "}");
}

std::string to_source(Element element);
std::string to_source(const KernelTraits& traits);
std::string to_source(SumOfScores sum);

/// Returns the source of the users' functions.
std::string definitions_of(const KernelTraits& traits);

/// The dtype must be a floating one of up to 32 bits.
inline Element element_of(DType dtype) {
  if (dtype == DType::float32) return Element::fp32;
  return dtype == DType::bfloat16 ? Element::bf16 : Element::fp16;
}

}  // namespace ioattn::cuda
