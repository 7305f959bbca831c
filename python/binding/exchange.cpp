#include "exchange.h"

#include <cstddef>
#include <stdexcept>
#include <string>
#include <utility>

namespace ioattn::python {
namespace {

namespace nb = nanobind;

std::string attribute_text(nb::handle object, const char* attribute) {
  const nb::object value = object.attr(attribute);
  return nb::str(nb::handle(value)).c_str();  // Only a handle is converted, as by str().
}

[[noreturn]] void refuse(const char* name, const std::string& reason) {
  throw std::invalid_argument(std::string(name) + " " + reason);
}

class TorchWording : public DlpackWording {
 public:
  explicit TorchWording(nb::handle tensor) : tensor_(tensor) {}

  [[nodiscard]] std::string dtype(const ioattn_tensor& /*tensor*/) const override {
    return attribute_text(tensor_, "dtype");
  }
  [[nodiscard]] std::string device(const ioattn_tensor& /*tensor*/) const override {
    return attribute_text(tensor_, "device");
  }
  [[nodiscard]] std::string no_memory() const override {
    return "its storage was freed, or it only stands for one";
  }

 private:
  nb::handle tensor_;
};

/// OpenMP keeps a thread count for each thread, and PyTorch gives a new thread its own only when
/// that thread first asks for it.
void adopt_thread_count() {
  thread_local bool adopted = false;
  if (!std::exchange(adopted, true)) nb::module_::import_("torch").attr("get_num_threads")();
}

}  // namespace

Exchange Exchange::with_torch() {
  const nb::module_ torch = nb::module_::import_("torch");
  const nb::object capsule = nb::getattr(torch.attr("Tensor"), dlpack::kAttribute, nb::none());
  const dlpack::ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName) != 0) {
    api = static_cast<dlpack::ExchangeApi*>(
        PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName));
  }
  while (api != nullptr && api->major_version != dlpack::kMajorVersion) api = api->older;
  if (api != nullptr && api->borrow != nullptr) return Exchange(api);

  const std::string message = "PyTorch " + attribute_text(torch, "__version__") +
                              " does not offer version " + std::to_string(dlpack::kMajorVersion) +
                              " of torch.Tensor." + dlpack::kAttribute +
                              ", through which ioattn reads tensors; install PyTorch 2.11 or later";
  throw nb::import_error(message.c_str());
}

ioattn_tensor Exchange::borrow(const char* name, nb::handle tensor) const {
  adopt_thread_count();  // Every call borrows a tensor before it works.
  ioattn_tensor borrowed{};
  if (api_->borrow(tensor.ptr(), &borrowed) == 0) return borrowed;
  const nb::python_error error;
  const std::string cause = nb::str(error.value()).c_str();
  // After its first line, PyTorch's message is a C++ stack trace.
  refuse(name, "must be a dense tensor in CPU or GPU memory, outside torch.func transforms (" +
                   cause.substr(0, cause.find('\n')) + ")");
}

Tensor Exchange::view(const char* name, nb::handle tensor, const char* dtypes) const {
  if (tensor.is_none()) return {};
  return from_dlpack(name, borrow(name, tensor), dtypes, TorchWording(tensor));
}

Workspace Exchange::workspace(nb::handle bytes) const {
  const ioattn_tensor borrowed = borrow("workspace", bytes);
  if (borrowed.ndim != 1) refuse("workspace", "must have one dimension");
  return {.data = address_of(borrowed), .bytes = static_cast<std::size_t>(borrowed.shape[0])};
}

Stream Exchange::current_stream(Device device) const {
  Stream stream = nullptr;
  if (device.type == DeviceType::cuda &&
      api_->current_stream(IOATTN_CUDA, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace ioattn::python
