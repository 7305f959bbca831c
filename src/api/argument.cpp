#include "api/argument.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace ioattn {
namespace {

// True if each axis steps over everything that the axes with smaller strides span.
bool axes_nest(const Dims& shape, const Dims& strides) {
  for (std::size_t outer = 0; outer < shape.size(); ++outer) {
    if (shape[outer] == 1) continue;
    const i64 step = std::abs(strides[outer]);
    i64 span = 0;
    for (std::size_t inner = 0; inner < shape.size(); ++inner) {
      const i64 inner_step = std::abs(strides[inner]);
      if (inner != outer && inner_step <= step) span += inner_step * (shape[inner] - 1);
    }
    if (span >= step) return false;
  }
  return true;
}

}  // namespace

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  u64 stride = 1;  // Unsigned, as the extents are not yet known to be sane.
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = static_cast<i64>(stride);
    stride *= static_cast<u64>(shape[axis]);
  }
  return strides;
}

Argument::Argument(const char* name, const ConstTensor& tensor, const Axes& axes)
    : name_(name), tensor_(tensor), axes_(&axes) {
  const Dims& shape = tensor.shape;
  const std::size_t rank = shape.size();
  if (rank < axes.least_rank || rank > axes.rank) {
    if (axes.rank == 0) reject_shape("it must have no axes");
    const std::string from =
        axes.least_rank < axes.rank ? std::to_string(axes.least_rank) + " to " : "";
    reject_shape("it must have " + from + std::to_string(axes.rank) +
                 (axes.rank == 1 ? " axis" : std::string(" axes, ") + axes.names));
  }
  if (tensor.strides.empty()) tensor_.strides = contiguous_strides(shape);
  if (tensor_.strides.size() != rank) {
    reject("has strides " + to_string(tensor.strides) + " for shape " + to_string(shape) +
           "; give one for each axis, or none");
  }
  for (std::size_t i = 0; i < rank; ++i) {
    const auto axis = static_cast<int>(axes.order[axes.rank - rank + i]);
    extents_[axis] = shape[i];
    strides_[axis] = tensor_.strides[i];
  }
  if (empty()) return;
  if (tensor.data == nullptr) reject("has shape " + to_string(shape) + " but its data is null");
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(tensor.dtype) != 0) {
    reject("has data that is not aligned to the size of " + to_string(tensor.dtype));
  }
}

void Argument::reject(const std::string& complaint) const {
  throw std::invalid_argument(name_ + (" " + complaint));
}

void Argument::reject_shape(const std::string& requirement) const {
  reject("has shape " + to_string(tensor_.shape) + "; " + requirement);
}

int Argument::extent(Axis axis, const char* meaning, int least, int most) const {
  if (size(axis) < least || size(axis) > most) {
    reject_shape(std::string("its ") + meaning + " must be from " + std::to_string(least) + " to " +
                 std::to_string(most));
  }
  return static_cast<int>(size(axis));
}

void Argument::expect(const Extents& extents, DType dtype, Device device, const char* model) const {
  expect_device(device, model);
  if (tensor_.dtype != dtype) {
    reject("has dtype " + to_string(tensor_.dtype) + "; to suit " + model + " it must be " +
           to_string(dtype));
  }
  if (extents_ == extents) return;
  Extents shape = {};
  for (std::size_t i = 0; i < axes_->rank; ++i)
    shape[i] = extents[static_cast<int>(axes_->order[i])];
  reject_shape(std::string("its ") + axes_->names + " must be " +
               to_string(Dims(std::span<const i64>(shape.data(), axes_->rank))));
}

void Argument::expect_device(Device device, const char* model) const {
  if (tensor_.device != device) {
    reject("is on device " + to_string(tensor_.device) + "; it must be on " + model + "'s, " +
           to_string(device));
  }
}

void Argument::expect_dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::count(allowed, tensor_.dtype) > 0) return;
  std::string names;
  for (const DType& dtype : allowed) {
    names += (names.empty() ? "" : &dtype == allowed.end() - 1 ? " or " : ", ") + to_string(dtype);
  }
  reject("has dtype " + to_string(tensor_.dtype) + "; it must be " + names);
}

void Argument::expect_writable() const {
  if (empty()) return;
  if (!axes_nest(tensor_.shape, tensor_.strides)) {
    reject("has strides " + to_string(tensor_.strides) + " for shape " + to_string(tensor_.shape) +
           "; an output's elements must not overlap");
  }
}

View Argument::view() const {
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): only outputs are written through.
  void* data = const_cast<void*>(tensor_.data);
  return {.data = data,
          .batch_stride = strides_[0],
          .row_stride = strides_[1],
          .head_stride = strides_[2],
          .column_stride = strides_[3]};
}

bool Argument::empty() const { return std::ranges::count(tensor_.shape, 0) > 0; }

bool is_latent(const Argument& keys, const Argument& values) {
  const View k = keys.view();
  const View v = values.view();
  const auto alike = [&](Axis axis, i64 View::* stride) {
    return values.size(axis) == 1 || v.*stride == k.*stride;
  };
  return v.data == k.data && values.size(Axis::column) <= keys.size(Axis::column) &&
         alike(Axis::batch, &View::batch_stride) && alike(Axis::row, &View::row_stride) &&
         alike(Axis::head, &View::head_stride) && alike(Axis::column, &View::column_stride);
}

void Memory::note(const char* name, const ConstTensor& tensor) {
  if (tensor.data == nullptr || std::ranges::count(tensor.shape, 0) > 0) return;
  tensors_.emplace_back(name, tensor.data);
}

View Memory::read(const Argument& input) {
  note(input.name(), input.tensor());
  return input.view();
}

View Memory::write(const Argument& output) {
  output.expect_writable();
  for (const auto& [name, data] : tensors_) {
    if (output.empty() || data != output.tensor().data) continue;
    output.reject(std::string("shares its memory with ") + name + "; an output needs its own");
  }
  return read(output);
}

}  // namespace ioattn
