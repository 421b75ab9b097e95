// The operators that touch memory itself: allocating, resizing and copying.
#pragma once

#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include "memory.h"

namespace simulated {
Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>, std::optional<Device> device,
             std::optional<bool> pin, std::optional<c10::MemoryFormat> format) {
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  c10::DeviceGuard guard(device.value_or(Device(CUDA)));
  return at::detail::empty_generic(size, device_memory, c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}
Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(CUDA)));
  return at::detail::empty_strided_generic(size, stride, device_memory, c10::DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}
void resize_storage(Storage storage, int64_t bytes) {
  c10::DeviceGuard guard(storage.device());
  catch_up(current);
  auto data = device_memory->allocate(bytes);
  if (auto kept = std::min<size_t>(bytes, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}
Tensor& set_storage(Tensor& self, Storage storage, int64_t offset, c10::IntArrayRef size, c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  auto* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  auto bytes = at::detail::computeStorageNbytes(self.sizes(), self.strides(), self.itemsize(), offset);
  if (self.numel() && bytes > storage.nbytes()) resize_storage(storage, bytes);
  return self;
}
Tensor& set_empty(Tensor& self) {
  c10::DeviceGuard guard(self.device());
  return set_storage(self, storage_of(device_memory->allocate(0), 0, device_memory), 0, {0}, {});
}
Tensor& copy(Tensor& self, const Tensor& source, bool non_blocking) {
  if (self.is_meta() || !self.numel()) return self;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  OnCpu below;
  Tensor to = on_host(self), from = on_host(source);
  if (self.is_cuda() == source.is_cuda()) return to.copy_(from), self;
  bool is_upload = self.is_cuda();
  auto index = (is_upload ? self : source).device().index();
  auto& host = is_upload ? source : self;
  // A copy that converts or reorders goes through a temporary on the host; a non-blocking one converts on the device.
  bool is_direct = host.is_non_overlapping_and_dense() && (non_blocking || self.dtype() == source.dtype());
  int64_t bytes = self.numel() * (non_blocking ? host : is_upload ? self : source).itemsize();
  S.counters[is_upload ? H2D_COPIES : D2H_COPIES]++, S.counters[is_upload ? H2D_BYTES : D2H_BYTES] += bytes;
  tell(is_upload ? "h2d" : "d2h", bytes);
  if (!non_blocking || !is_direct || !is_pinned(host.storage().data())) {
    if (!non_blocking || !is_upload) wait_for_stream(is_upload ? "sync:h2d" : "sync:d2h", index);
    return to.copy_(from), self;
  }
  Span span(host);
  catch_up(index, &span);
  if (is_upload) {
    Tensor sent = from.clone();
    if (to.is_non_overlapping_and_dense()) std::memset(to.data_ptr(), 0xFF, to.nbytes());
    finish_late(index, span, true, [target = over(self.storage(), self), sent] {
      OnCpu below;
      if (target.storage().nbytes()) over(host_storage(target.storage()), target).copy_(sent);
    });
    finish_late(index, span, false, [live = over(source.storage(), source), sent] {
      TORCH_CHECK(!std::memcmp(live.const_data_ptr(), sent.const_data_ptr(), sent.nbytes()),
                  "Simulated CUDA: pinned memory was changed while a copy from it was under way");
    });
  } else {
    std::memset(self.data_ptr(), 0xFF, self.nbytes());
    finish_late(index, span, false, [target = over(self.storage(), self), value = from.clone()] {
      OnCpu below;
      target.copy_(value);
    });
  }
  return self;
}
}  // namespace simulated
