// What a kernel is for, in a caller's words, for the error that refuses to compile it.
#pragma once

#include <string>

#include "cuda/common/passes.h"

namespace ioattn::cuda {

std::string purpose_of(Element element);
std::string purpose_of(const KernelTraits& traits);

/// Describes whichever of these fields the configuration has.
template <class Config>
std::string purpose_of(const Config& config) {
  std::string text;
  if constexpr (requires { config.element; }) text = purpose_of(config.element);
  if constexpr (requires { config.traits; }) text = purpose_of(config.traits);
  if constexpr (requires { config.served(); }) text = purpose_of(config.served());
  if constexpr (requires { config.build; }) text = purpose_of(config.build);
  if constexpr (requires { config.method; }) {
    if (text.empty()) text = purpose_of(Element::fp32);
    if (config.method == decltype(config.method)::tf32) text += ", allow_tf32";
  }
  if constexpr (requires { config.ordered; }) text += config.ordered != 0 ? ", deterministic" : "";
  if constexpr (requires { config.sum; }) {
    if (config.sum == SumOfScores::by_token) text += ", packed weights";
    if (config.sum == SumOfScores::captured) text += ", gradients of captured tensors";
  }
  if constexpr (requires { config.tile.value_stages(); }) {
    if (config.tile.eight_bits != 0)
      text += config.tile.eight_bits == config.tile.kInt8 ? ", allow_fp8" : ", 8-bit inputs";
  } else if constexpr (requires { config.tile.eight_bits; }) {
    if (config.tile.eight_bits != 0) text += ", an 8-bit cache";
  }
  if constexpr (requires { config.tile.forward; }) {
    if (config.tile.forward.eight_bits != 0) text += ", 8-bit inputs";
  }
  if constexpr (requires { config.tile.latent; }) {
    if (config.tile.latent != 0) text += ", a latent cache";
  }
  if constexpr (requires { config.tile.gathers; }) {
    if (config.tile.gathers != 0) text += ", unaligned";
  }
  return text;
}

}  // namespace ioattn::cuda
