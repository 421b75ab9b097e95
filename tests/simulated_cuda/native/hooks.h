// What torch asks a CUDA build for. Each device has its own generator, so a state that is not restored shows.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>

#include "memory.h"

namespace simulated {
struct Random final : c10::GeneratorImpl {
  at::Generator inner = at::detail::createCPUGenerator();
  explicit Random(DeviceIndex i) : GeneratorImpl(Device(CUDA, i), c10::DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { inner.set_current_seed(seed); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  uint64_t current_seed() const override { return inner.current_seed(); }
  uint64_t seed() override { return inner.seed(); }
  void set_state(const c10::TensorImpl& state) override { inner.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl* clone_impl() const override { auto* r = new Random(device().index()); r->inner = inner.clone(); return r; }
};
const at::Generator& default_generator(DeviceIndex index) {
  static auto* all = new at::Generator[MAX_DEVICES];
  Lock lock(S.mutex);
  if (!all[index].defined()) all[index] = at::make_generator<Random>(index);
  return all[index];
}

struct SimHooks final : at::CUDAHooksInterface {
  explicit SimHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex i) const override { return S.used[i] > 0; }
  int getNumGPUs() const override { return S.devices; }
  DeviceIndex deviceCount() const override { return S.devices; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_memory; }
  const at::Generator& getDefaultGenerator(DeviceIndex i) const override { return default_generator(resolved(i)); }
  at::Generator getNewGenerator(DeviceIndex i) const override { return at::make_generator<Random>(resolved(i)); }
  std::string showConfig() const override { return "  - simulated CUDA\n"; }
};
}  // namespace simulated
