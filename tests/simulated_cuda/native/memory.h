// Device memory and pinned memory, both the host's underneath, and views of the same bytes from the other side.
#pragma once

#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "streams.h"

namespace simulated {
struct Block { c10::DataPtr host; int64_t bytes; DeviceIndex index; };
c10::DataPtr on_device(c10::DataPtr host, int64_t bytes, DeviceIndex index) {
  int64_t cap = S.counters[CAP];
  TORCH_CHECK_WITH(OutOfMemoryError, !cap || S.counters[ALLOCATED] + bytes <= cap, "CUDA out of memory. Tried to allocate ",
                   bytes, " bytes, with ", S.counters[ALLOCATED].load(), " of ", cap, " in use.");
  S.counters[PEAK] = std::max<int64_t>(S.counters[PEAK], S.counters[ALLOCATED] += bytes);
  S.used[index] += bytes;
  void* data = host.get();
  auto release = [](void* p) { auto* b = static_cast<Block*>(p); S.counters[ALLOCATED] -= b->bytes; delete b; };
  return {data, new Block{std::move(host), bytes, index}, release, Device(CUDA, index)};
}
struct DeviceMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto host = c10::GetDefaultCPUAllocator()->allocate(bytes);
    if (bytes) std::memset(host.get(), 0xFF, bytes);  // NaN: a caching allocator does not hand out zeros
    return on_device(std::move(host), bytes, current);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    auto* block = new Block{c10::GetDefaultCPUAllocator()->allocate(bytes), int64_t(bytes), 0};
    Lock lock(S.mutex);
    S.pinned[static_cast<char*>(block->host.get())] = bytes;
    S.counters[PINNED] += bytes;
    auto release = [](void* p) {
      auto* b = static_cast<Block*>(p);
      Lock lock(S.mutex);
      S.pinned.erase(static_cast<char*>(b->host.get()));
      S.counters[PINNED] -= b->bytes;
      delete b;
    };
    return {block->host.get(), block, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
};
auto* device_memory = new DeviceMemory;
auto* pinned_memory = new PinnedMemory;
bool is_pinned(const void* data) {
  Lock lock(S.mutex);
  auto after = S.pinned.upper_bound(static_cast<const char*>(data));
  return after != S.pinned.begin() && data < std::prev(after)->first + std::prev(after)->second;
}

Storage storage_of(c10::DataPtr data, size_t bytes, c10::Allocator* allocator) {
  return Storage(Storage::use_byte_size_t(), bytes, std::move(data), allocator, true);
}
Storage host_storage(const Storage& s) {
  auto release = [](void* p) { delete static_cast<Storage*>(p); };
  return storage_of({s.mutable_data(), new Storage(s), release, Device(c10::kCPU)}, s.nbytes(), c10::GetDefaultCPUAllocator());
}
void copy_shape(const Tensor& to, const Tensor& from) {
  to.unsafeGetTensorImpl()->set_sizes_and_strides(from.sizes(), from.strides(), from.storage_offset());
}
Tensor over(Storage storage, const Tensor& like) {
  c10::DispatchKeySet keys(storage.device_type() == CUDA ? DispatchKey::CUDA : DispatchKey::CPU);
  auto t = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
  copy_shape(t, like);
  t._set_conj(like.is_conj());
  t._set_neg(like.is_neg());
  return t;
}
void require_memory(const Tensor& t) {
  TORCH_CHECK(!t.numel() || t.storage().nbytes(), "CUDA error: an illegal memory access (the tensor's storage was freed)");
}
Tensor on_host(const Tensor& t) {
  if (!t.is_cuda()) return t;
  catch_up(t.device().index());
  require_memory(t);
  return over(host_storage(t.storage()), t);
}
struct OnCpu {  // inside a CPU kernel, nothing above the backend may run again
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset};
};
}  // namespace simulated
