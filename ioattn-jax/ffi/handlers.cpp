// XLA's entry points, one for each platform. Each supplies a pass with its device, stream and
// memory.
//
// The workspace is taken when a call runs, since its size depends on the GPU's model and on the
// number of threads, and a traced program is bound to neither.
#include <exception>
#include <new>

#include "pass.h"

namespace ioattn::jax {
namespace {

template <class Body>
ffi::Error guarded(const Body& body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const Failure& failure) {
    return failure.error;
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "ioattn: there is no memory for the workspace"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

/// XLA has no allocator for a handler on the CPU, where the pass has ended when the call returns.
ffi::Error on_cpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded([&] {
    std::vector<std::unique_ptr<std::byte[]>> held;
    const auto allocate = [&](std::size_t bytes) -> void* {
      return held.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes)).get();
    };
    Frame frame({IOATTN_CPU, 0}, operands, results, attributes);
    run_pass(frame, allocate, nullptr);
  });
}

/// XLA takes the scratch memory back at once, but reuses it only for later work on the stream.
ffi::Error on_cuda(void* stream, int32_t ordinal, ffi::ScratchAllocator scratch,
                   ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return guarded([&] {
    const auto allocate = [&](std::size_t bytes) -> void* {
      if (bytes == 0) return nullptr;
      const std::optional<void*> memory = scratch.Allocate(bytes);
      if (!memory) throw std::bad_alloc();
      return *memory;
    };
    Frame frame({IOATTN_CUDA, ordinal}, operands, results, attributes);
    run_pass(frame, allocate, stream);
  });
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(ioattn_xla_cpu, on_cpu,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

// It is not marked as fit for command buffers, whose replays would outlive the scratch memory.
XLA_FFI_DEFINE_HANDLER_SYMBOL(ioattn_xla_cuda, on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::ScratchAllocator>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs());

#pragma GCC visibility pop

}  // namespace ioattn::jax
