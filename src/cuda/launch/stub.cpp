#include "cuda/launch/stub.h"

#include <sstream>

#include "cuda/launch/device_function.h"

namespace ioattn::cuda {

KernelSource source_of(const Stub& stub) {
  const std::string name = "ioattn_" + stub.function;
  const std::string arguments =
      stub.template_arguments.empty() ? "" : "<" + stub.template_arguments + ">";
  std::ostringstream text;
  text << "#define IOATTN_CODE_PATH " << stub.architecture.code_path << "\n"
       << "#include \"cuda/" << stub.header << "\"\n"
       << (stub.definitions.empty() ? "" : "namespace ioattn::cuda {\n" + stub.definitions + "}\n")
       << "namespace " << stub.scope << " {\n"
       << "extern \"C\" __global__ void __launch_bounds__(" << stub.threads
       << (stub.resident > 0 ? ", " + std::to_string(stub.resident) : "") << ") " << name
       << "(const __grid_constant__ " << stub.params << " params) {\n"
       << "  " << stub.function << arguments << "(params);\n"
       << "}\n}\n";
  return {.name = name,
          .text = text.str(),
          .architecture = "sm_" + std::to_string(stub.architecture.number)};
}

std::string to_source(Element element) {
  if (element == Element::fp32) return "Element::fp32";
  return element == Element::bf16 ? "Element::bf16" : "Element::fp16";
}

std::string to_source(const KernelTraits& traits) {
  const auto& [element, dim, v_dim, features, score_function, mask_function] = traits;
  return "KernelTraits{" + to_source(element) + ", " + std::to_string(dim) + ", " +
         std::to_string(v_dim) + ", " + to_source("Features", features) + "}";
}

std::string to_source(SumOfScores sum) {
  return "SumOfScores{" + std::to_string(static_cast<int>(sum)) + "}";
}

std::string definitions_of(const KernelTraits& traits) {
  return DeviceFunction::source_of(traits.score_function) +
         DeviceFunction::source_of(traits.mask_function);
}

}  // namespace ioattn::cuda
