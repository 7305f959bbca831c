#include "warmup.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>

#include "ioattn/warmup.h"
#include "options.h"

namespace ioattn::python {

void bind_warmup(nanobind::module_& module, Exchange torch) {
  namespace nb = nanobind;
  using namespace nb::literals;
  // A dtype crosses as a tensor that has it.
  module.def(
      "warmup",
      [torch](std::optional<int> gpu, nb::handle dtype, int dim, int v_dim, nb::handle cache_dtype,
              nb::handle bias, bool window, bool mask, bool block_mask, bool alibi, bool softcap,
              bool sinks, bool dropout, bool allow_tf32, bool training, bool deterministic,
              bool unaligned, bool return_max, bool fp8_inputs, bool allow_fp8,
              const nb::dict& functions, std::vector<bool> learned) {
        const auto dtype_if_given = [&](const char* name, nb::handle like, const char* allowed) {
          const Tensor view = torch.view(name, like, allowed);
          return view.given() ? std::optional(view.dtype) : std::nullopt;
        };
        const CallOptions traced = options_of(torch, functions);
        const Model model = {
            .device = gpu ? Device::cuda(*gpu) : Device::cpu(),
            .dtype = torch.view("the model", dtype).dtype,
            .dim = dim,
            .v_dim = v_dim,
            .cache_dtype = dtype_if_given("the cache", cache_dtype, "the model's or float8_e4m3fn"),
            .window = window,
            .mask = mask,
            .block_mask = block_mask,
            .bias = dtype_if_given("bias", bias, "float32 or the model's"),
            .alibi = alibi,
            .softcap = softcap,
            .sinks = sinks,
            .dropout = dropout,
            .allow_tf32 = allow_tf32,
            .training = training,
            .deterministic = deterministic,
            .unaligned = unaligned,
            .max_scores = return_max,
            .score_mod = traced.score_mod,
            .mask_mod = traced.mask_mod,
            .learned = std::move(learned),
            .fp8_inputs = fp8_inputs,
            .allow_fp8 = allow_fp8};
        const nb::gil_scoped_release release;
        const WarmupCounts counts = warmup(model);
        return std::tuple(counts.kernels, counts.compiled, counts.from_disk);
      },
      "gpu"_a.none(), "dtype"_a, "dim"_a, "v_dim"_a, "cache_dtype"_a.none(), "bias"_a.none(),
      "window"_a, "mask"_a, "block_mask"_a, "alibi"_a, "softcap"_a, "sinks"_a, "dropout"_a,
      "allow_tf32"_a, "training"_a, "deterministic"_a, "unaligned"_a, "return_max"_a,
      "fp8_inputs"_a, "allow_fp8"_a, "functions"_a, "learned"_a);
  module.def("forbid_compiles", forbid_compiles, "forbid"_a);
}

}  // namespace ioattn::python
