// ioattn._native._core: the C++ interface, with PyTorch tensors for views. _core.pyi declares its
// types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "exchange.h"
#include "ioattn/ioattn.h"
#include "options.h"
#include "patterns.h"
#include "tasks.h"
#include "warmup.h"

namespace ioattn::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

using BlockSize = std::pair<std::int64_t, std::int64_t>;

/// Runs Python's signal handlers, and throws what they raise, as that of Ctrl-C does.
void handle_signals() {
  // Only the main thread has any, and another could be ended for taking the GIL during exit.
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// Runs a plan on PyTorch's current stream. The workspace, `allocate(like, bytes)`, may be freed
/// while the GPU still uses it, since PyTorch's allocator reuses memory in stream order. On the CPU
/// it may be None, and then comes from the heap.
void run(const Exchange& torch, const Plan& plan, Device device, nb::handle like,
         nb::handle allocate) {
  const std::size_t bytes = plan.workspace_size();
  const nb::object memory = bytes == 0 ? nb::none() : allocate(like, bytes);
  const auto own = std::make_unique_for_overwrite<std::byte[]>(memory.is_none() ? bytes : 0);
  const Workspace workspace =
      memory.is_none() ? Workspace{own.get(), bytes} : torch.workspace(memory);
  Stream stream = torch.current_stream(device);
  const nb::gil_scoped_release release;
  if (device == Device::cpu()) return plan.run(workspace, stream, handle_signals);
  plan.run(workspace, stream);
}

/// A view in the library's order of axes. One of the wrong rank is left for the library to refuse.
Tensor rows_of(const Exchange& torch, const char* name, nb::handle tensor, bool heads_first) {
  Tensor view = torch.view(name, tensor);
  if (heads_first && view.shape.size() == 4) {
    std::swap(view.shape[1], view.shape[2]);
    std::swap(view.strides[1], view.strides[2]);
  }
  return view;
}

template <class View>
std::vector<View> views_of(const Exchange& torch, const char* name, const nb::tuple& tensors) {
  std::vector<View> views;
  for (const nb::handle tensor : tensors) {
    const std::string entry = name + ("[" + std::to_string(views.size())) + "]";
    views.push_back(torch.view(entry.c_str(), tensor));
  }
  return views;
}

/// `given` has an entry for each field, and the library's order of axes.
std::optional<Tangents> tangents_of(const Exchange& torch, nb::handle given) {
  if (given.is_none()) return std::nullopt;
  const auto views = views_of<ConstTensor>(torch, "along", nb::cast<nb::tuple>(given));
  return Tangents{views.at(0), views.at(1), views.at(2), views.at(3),
                  views.at(4), views.at(5), views.at(6)};
}

void bind_forward(nb::module_& module, Exchange torch) {
  module.def(
      "forward",
      [torch](nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
              const nb::dict& given, nb::handle allocate, nb::handle lse_rest,
              nb::handle max_scores) {
        const CallOptions options = options_of(torch, given);
        const ForwardTensors tensors{.q = rows_of(torch, "q", q, options.heads_first),
                                     .k = rows_of(torch, "k", k, options.heads_first),
                                     .v = rows_of(torch, "v", v, options.heads_first),
                                     .out = rows_of(torch, "out", out, options.out_heads_first),
                                     .lse = torch.view("lse", lse),
                                     .lse_rest = torch.view("lse_rest", lse_rest),
                                     .max_scores = torch.view("max_scores", max_scores),
                                     .q_scale = options.q_scale,
                                     .k_scale = options.k_scale,
                                     .v_scale = options.v_scale};
        run(torch, plan(tensors, options), tensors.q.device, q, allocate);
      },
      "q"_a, "k"_a, "v"_a, "out"_a, "lse"_a.none(), "options"_a, "allocate"_a,
      "lse_rest"_a = nb::none(), "max_scores"_a = nb::none());
}

void bind_backward(nb::module_& module, Exchange torch) {
  module.def(
      "backward",
      [torch](nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
              nb::handle dout, nb::handle dlse, nb::handle dq, nb::handle dk, nb::handle dv,
              const nb::dict& given, nb::handle allocate, nb::handle lse_rest, nb::handle dbias,
              nb::handle dsinks, const nb::tuple& dcaptured, nb::handle along) {
        const auto captured = views_of<Tensor>(torch, "dcaptured", dcaptured);
        const CallOptions options = options_of(torch, given);
        const auto rows = [&](const char* name, nb::handle tensor) {
          return rows_of(torch, name, tensor, options.heads_first);
        };
        const BackwardTensors tensors{.q = rows("q", q),
                                      .k = rows("k", k),
                                      .v = rows("v", v),
                                      .out = rows_of(torch, "out", out, options.out_heads_first),
                                      .lse = torch.view("lse", lse),
                                      .dout = rows_of(torch, "dout", dout, options.out_heads_first),
                                      .dlse = torch.view("dlse", dlse),
                                      .dq = rows("dq", dq),
                                      .dk = rows("dk", dk),
                                      .dv = rows("dv", dv),
                                      .lse_rest = torch.view("lse_rest", lse_rest),
                                      .dbias = torch.view("dbias", dbias),
                                      .dsinks = torch.view("dsinks", dsinks),
                                      .dcaptured = captured,
                                      .along = tangents_of(torch, along)};
        run(torch, plan(tensors, options), tensors.q.device, q, allocate);
      },
      "q"_a, "k"_a, "v"_a, "out"_a, "lse"_a, "dout"_a, "dlse"_a.none(), "dq"_a, "dk"_a, "dv"_a,
      "options"_a, "allocate"_a, "lse_rest"_a = nb::none(), "dbias"_a = nb::none(),
      "dsinks"_a = nb::none(), "dcaptured"_a = nb::tuple(), "along"_a = nb::none());
}

void bind_tangent(nb::module_& module, Exchange torch) {
  module.def(
      "tangent",
      [torch](nb::handle q, nb::handle k, nb::handle v, nb::handle out, nb::handle lse,
              nb::handle lse_rest, const nb::tuple& along, nb::handle then_along,
              nb::handle out_tangent, nb::handle lse_tangent, const nb::dict& options,
              nb::handle allocate) {
        const TangentTensors tensors{.q = torch.view("q", q),
                                     .k = torch.view("k", k),
                                     .v = torch.view("v", v),
                                     .out = torch.view("out", out),
                                     .lse = torch.view("lse", lse),
                                     .lse_rest = torch.view("lse_rest", lse_rest),
                                     .along = tangents_of(torch, along).value_or(Tangents{}),
                                     .then_along = tangents_of(torch, then_along),
                                     .out_tangent = torch.view("out_tangent", out_tangent),
                                     .lse_tangent = torch.view("lse_tangent", lse_tangent)};
        run(torch, plan(tensors, options_of(torch, options)), tensors.q.device, q, allocate);
      },
      "q"_a, "k"_a, "v"_a, "out"_a, "lse"_a, "lse_rest"_a.none(), "along"_a, "then_along"_a.none(),
      "out_tangent"_a, "lse_tangent"_a, "options"_a, "allocate"_a);
}

void bind_cache(nb::module_& module, Exchange torch) {
  module.def(
      "forward_with_cache",
      [torch](nb::handle q, nb::handle k_cache, nb::handle v_cache, nb::handle cache_lengths,
              nb::handle out, nb::handle lse, const nb::dict& options, nb::handle allocate,
              nb::handle new_k, nb::handle new_v, nb::handle page_table, nb::handle cache_rows,
              nb::handle cache_starts, nb::handle cos, nb::handle sin, bool interleaved,
              nb::handle k_scale, nb::handle v_scale, bool same_query_position,
              nb::handle draft_mask, std::int64_t shared_prefix, nb::handle shared_prefix_tensor,
              nb::handle q_scale, nb::handle max_scores) {
        const CacheTensors tensors{
            .q = torch.view("q", q),
            .k_cache = torch.view("k_cache", k_cache, kCached),
            .v_cache = torch.view("v_cache", v_cache, kCached),
            .cache_lengths = torch.view("cache_lengths", cache_lengths, kIntegers),
            .out = torch.view("out", out),
            .lse = torch.view("lse", lse),
            .new_k = torch.view("new_k", new_k, "q's"),
            .new_v = torch.view("new_v", new_v, "q's"),
            .page_table = torch.view("page_table", page_table, kIntegers),
            .cache_rows = torch.view("cache_rows", cache_rows, kIntegers),
            .cache_starts = torch.view("cache_starts", cache_starts, kIntegers),
            .rotary = {.cos = torch.view("rotary.cos", cos, kNumbers),
                       .sin = torch.view("rotary.sin", sin, kNumbers),
                       .interleaved = interleaved,
                       .same_query_position = same_query_position},
            .k_scale = torch.view("k_scale", k_scale, "float32"),
            .v_scale = torch.view("v_scale", v_scale, "float32"),
            .max_scores = torch.view("max_scores", max_scores),
            .draft_mask = torch.view("draft_mask", draft_mask, "bool"),
            .shared_prefix = shared_prefix,
            .shared_prefix_tensor = torch.view("shared_prefix", shared_prefix_tensor, kIntegers),
            .q_scale = torch.view("q_scale", q_scale, "float32")};
        run(torch, plan(tensors, options_of(torch, options)), tensors.q.device, q, allocate);
      },
      "q"_a, "k_cache"_a, "v_cache"_a, "cache_lengths"_a, "out"_a, "lse"_a.none(), "options"_a,
      "allocate"_a, "new_k"_a = nb::none(), "new_v"_a = nb::none(), "page_table"_a = nb::none(),
      "cache_rows"_a = nb::none(), "cache_starts"_a = nb::none(), "cos"_a = nb::none(),
      "sin"_a = nb::none(), "interleaved"_a = false, "k_scale"_a = nb::none(),
      "v_scale"_a = nb::none(), "same_query_position"_a = false, "draft_mask"_a = nb::none(),
      "shared_prefix"_a = 0, "shared_prefix_tensor"_a = nb::none(), "q_scale"_a = nb::none(),
      "max_scores"_a = nb::none());
}

void bind_merge(nb::module_& module, Exchange torch) {
  module.def(
      "merge",
      [torch](const nb::tuple& outs, const nb::tuple& lses, nb::handle out, nb::handle lse,
              nb::handle allocate) {
        const auto out_views = views_of<ConstTensor>(torch, "outs", outs);
        const auto lse_views = views_of<ConstTensor>(torch, "lses", lses);
        const MergeTensors tensors{.outs = out_views,
                                   .lses = lse_views,
                                   .out = torch.view("out", out),
                                   .lse = torch.view("lse", lse)};
        run(torch, plan(tensors), tensors.out.device, out, allocate);
      },
      "outs"_a, "lses"_a, "out"_a, "lse"_a, "allocate"_a);
  module.def(
      "merge_backward",
      [torch](const nb::tuple& outs, const nb::tuple& lses, nb::handle dout, nb::handle dlse,
              const nb::tuple& douts, const nb::tuple& dlses, nb::handle allocate) {
        const auto out_views = views_of<ConstTensor>(torch, "outs", outs);
        const auto lse_views = views_of<ConstTensor>(torch, "lses", lses);
        const auto dout_views = views_of<Tensor>(torch, "douts", douts);
        const auto dlse_views = views_of<Tensor>(torch, "dlses", dlses);
        const MergeBackwardTensors tensors{.outs = out_views,
                                           .lses = lse_views,
                                           .dout = torch.view("dout", dout),
                                           .dlse = torch.view("dlse", dlse),
                                           .douts = dout_views,
                                           .dlses = dlse_views};
        run(torch, plan(tensors), tensors.dout.device, dout, allocate);
      },
      "outs"_a, "lses"_a, "dout"_a, "dlse"_a.none(), "douts"_a, "dlses"_a, "allocate"_a);
}

void bind_inspection(nb::module_& module, Exchange torch) {
  module.def(
      "attention_weights",
      [torch](nb::handle q, nb::handle k, nb::handle weights, const nb::dict& options,
              nb::handle allocate) {
        const WeightsTensors tensors{.q = torch.view("q", q),
                                     .k = torch.view("k", k),
                                     .weights = torch.view("weights", weights)};
        run(torch, plan(tensors, options_of(torch, options)), tensors.q.device, q, allocate);
      },
      "q"_a, "k"_a, "weights"_a, "options"_a, "allocate"_a);
  module.def(
      "dropout_mask",
      [torch](nb::handle mask, const nb::dict& given) {
        const CallOptions options = options_of(torch, given);
        const Tensor view = torch.view("mask", mask, "bool");
        Stream stream = torch.current_stream(view.device);
        const nb::gil_scoped_release release;
        dropout_mask(view, options, stream);
      },
      "mask"_a, "options"_a);
}

void bind_prepare(nb::module_& module, Exchange torch) {
  module.def(
      "prepare",
      [torch](nb::handle blocks, BlockSize block_size, nb::handle allocate) {
        const BlockLayout layout = {.blocks = torch.view("layout", blocks, "bool"),
                                    .query_block = block_size.first,
                                    .key_block = block_size.second};
        nb::object prepared = allocate(blocks, prepared_size(layout));
        const Workspace memory = torch.workspace(prepared);
        Stream stream = torch.current_stream(layout.blocks.device);
        {
          const nb::gil_scoped_release release;
          prepare(layout, memory, stream);
        }
        return prepared;
      },
      "blocks"_a, "block_size"_a, "allocate"_a);
  module.def(
      "classify_blocks",
      [torch](nb::handle any, nb::handle all, BlockSize lengths, BlockSize block_size,
              const nb::dict& options, nb::handle allocate) {
        const ClassifyTensors tensors = {torch.view("any", any), torch.view("all", all),
                                         lengths.first,          lengths.second,
                                         block_size.first,       block_size.second};
        run(torch, plan(tensors, options_of(torch, options).mask_mod), tensors.any.device, any,
            allocate);
      },
      "any"_a, "all"_a, "lengths"_a, "block_size"_a, "options"_a, "allocate"_a);
}

void bind_system(nb::module_& module, Exchange torch) {
  nb::class_<GpuInfo>(module, "GpuInfo")
      .def_ro("name", &GpuInfo::name)
      .def_ro("architecture", &GpuInfo::architecture)
      .def_ro("multiprocessors", &GpuInfo::multiprocessors)
      .def_ro("memory_bytes", &GpuInfo::memory_bytes)
      .def_ro("backend", &GpuInfo::backend);
  nb::class_<SystemInfo>(module, "SystemInfo")
      .def_ro("version", &SystemInfo::version)
      .def_ro("cpu_backend", &SystemInfo::cpu_backend)
      .def_ro("cpu_threads", &SystemInfo::cpu_threads)
      .def_ro("gpus", &SystemInfo::gpus)
      .def_ro("driver_version", &SystemInfo::driver_version)
      .def_ro("driver_problem", &SystemInfo::driver_problem)
      .def_ro("compiler_version", &SystemInfo::compiler_version)
      .def_ro("compiler_path", &SystemInfo::compiler_path)
      .def_ro("compiler_problem", &SystemInfo::compiler_problem)
      .def_ro("cache_directory", &SystemInfo::cache_directory)
      .def_ro("cache_entries", &SystemInfo::cache_entries)
      .def_ro("cache_bytes", &SystemInfo::cache_bytes)
      .def_ro("kernels_compiled", &SystemInfo::kernels_compiled)
      .def_ro("kernels_from_disk", &SystemInfo::kernels_from_disk);
  module.def("system_info", system_info, nb::call_guard<nb::gil_scoped_release>());
  module.def("add_compiler_directory", add_compiler_directory, "directory"_a);
  module.def(
      "cpu_peak_flops",
      [torch](nb::handle like) {
        const DType dtype = torch.view("like", like).dtype;
        const nb::gil_scoped_release release;
        return cpu_peak_flops(dtype);
      },
      "like"_a);
}

}  // namespace
}  // namespace ioattn::python

NB_MODULE(_core, module) {
  using namespace ioattn::python;
  // An object that is still alive at exit is no leak.
  nb::set_leak_warnings(false);
  const Exchange torch = Exchange::with_torch();
  module.attr("__version__") = IOATTN_VERSION;
  module.attr("MAX_HEAD_DIM") = ioattn::kMaxHeadDim;
  module.attr("MAX_OPERATIONS") = ioattn::Function::kMaxOperations;
  module.attr("MAX_TENSORS") = ioattn::Function::kMaxTensors;
  bind_forward(module, torch);
  bind_backward(module, torch);
  bind_tangent(module, torch);
  bind_cache(module, torch);
  bind_merge(module, torch);
  bind_inspection(module, torch);
  bind_prepare(module, torch);
  bind_patterns(module);
  bind_system(module, torch);
  bind_tasks(module);
  bind_warmup(module, torch);
}
