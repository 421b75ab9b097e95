// A simulated CUDA device for a CPU build of torch. Memory is the host's and kernels are the CPU's, but tensors carry
// the CUDA dispatch key, so every `device.type == "cuda"` branch, CUDA autocast and the autograd device threads are real.
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "operators.h"
#include "tensors.h"

using namespace simulated;

namespace at { C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, SimHooks); }  // torch asks for this very key
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

TORCH_LIBRARY(simulated_cuda, m) {
  m.def("on_host(Tensor t) -> Tensor", torch::dispatch(DispatchKey::CompositeExplicitAutograd, &on_host));
  m.def("resize_storage(Storage s, int bytes) -> ()", &resize_storage);
  m.def("default_generator(int index) -> Generator?", [](int64_t index) { return default_generator(index); });
}

extern "C" {
int64_t sim_get(int counter) { return S.counters[counter]; }
void sim_set(int counter, int64_t value) { S.counters[counter] = value; }
int64_t sim_used(int index) { return S.used[index]; }
void sim_listen(void (*listener)(const char*, int64_t)) { S.listener = listener; }
// As `cudaHostRegister` and `cudaHostUnregister`, with their error codes.
int sim_lock(const char* data, size_t bytes) {
  Lock lock(S.mutex);
  return is_pinned(data) || is_pinned(data + bytes - 1) ? 712 : (S.pinned[data] = bytes, 0);
}
int sim_unlock(const char* data) { Lock lock(S.mutex); return S.pinned.erase(data) ? 0 : 713; }
void sim_devices(int count) { S.devices = count; }

// After `import torch`. A fallback is not enough: it would lose to the composite kernels of structured operators.
void sim_register() {
  c10::SetAllocator(CUDA, device_memory);
  auto& m = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("copy_", &copy);
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("unfold", &at::native::unfold);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("set_", &set_empty);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(&at::native::set_));
  m.impl("set_.source_Tensor", &at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", &set_storage);
  m.impl("record_stream", [](Tensor&, c10::Stream) {});
  for (auto name : {"convolution", "convolution_backward"})  // their composite kernels would choose cuDNN or the like
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    if (name.getNamespace() != "aten" || !op->hasKernelForDispatchKey(DispatchKey::CPU) || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    auto whole = name.overload_name.empty() ? name.name : name.name + "." + name.overload_name;
    m.impl(whole.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}
}
