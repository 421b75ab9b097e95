// Runs any operator on its CPU kernel, and refuses the mixtures of devices that CUDA refuses.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "hooks.h"

namespace simulated {
const std::set<std::string> TAKES_HOST_INDICES = {"index", "index_put_", "_index_put_impl_", "_index_put_impl"};
const std::set<std::string> TAKES_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", "_index_put_impl_",
    "_fused_adam_", "_fused_adamw_", "_fused_sgd_", "eq", "ne", "lt", "le", "gt", "ge", "floor_divide", "floor_divide_"};
const std::set<std::string> WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique", "_unique2", "unique_dim",
    "unique_consecutive", "bincount", "equal", "repeat_interleave"};

struct Call {
  std::string name;
  bool is_pointwise;
  std::optional<Device> device;
  std::map<c10::StorageImpl*, std::pair<Storage, Storage>> storages;  // the device's and the host's
  struct Operand { Tensor device, host; bool is_written; };
  std::vector<Operand> operands;

  void refuse(Device other, const c10::Argument& argument) const {
    TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ",
                device.value_or(Device(CUDA, current)), " and ", other, "! (argument ", argument.name(), " of ", name, ")");
  }
  Tensor lower(const Tensor& t, const c10::Argument& argument) {
    if (!t.defined()) return t;
    bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && TAKES_HOST_INDICES.count(name);
    if (!t.is_cuda()) {
      bool is_scalar = !t.dim() && !is_written && (is_pointwise || TAKES_HOST_SCALARS.count(name) ||
                                                   t.unsafeGetTensorImpl()->is_wrapped_number());
      if (!is_scalar && !is_index) refuse(t.device(), argument);
      if (is_index) {
        S.counters[H2D_COPIES]++, S.counters[H2D_BYTES] += t.nbytes(), tell("h2d", t.nbytes());
        wait_for_stream("sync:h2d", current);
      }
      return t;
    }
    if (device && *device != t.device()) refuse(t.device(), argument);
    device = t.device();
    if (is_index && t.scalar_type() == c10::kBool) wait_for_stream("sync:mask", device->index());
    if (!is_written) require_memory(t);
    for (auto& known : operands)
      if (known.device.is_same(t)) return known.is_written |= is_written, known.host;
    auto& pair = storages[t.storage().unsafeGetStorageImpl()];
    if (!pair.first) pair = {t.storage(), host_storage(t.storage())};
    return operands.emplace_back(Operand{t, over(pair.second, t), is_written}).host;
  }
  void keep_resizes() {
    for (auto& [_, pair] : storages)
      if (auto& [theirs, ours] = pair; ours.data() != theirs.data()) {
        theirs.set_data_ptr_noswap(on_device(ours.set_data_ptr({ours.mutable_data(), Device(c10::kCPU)}), ours.nbytes(), device->index()));
        theirs.set_nbytes(ours.nbytes());
      }
    for (auto& operand : operands)
      if (operand.is_written) copy_shape(operand.device, operand.host);
  }
  Tensor raise(const Tensor& t) {
    if (!t.defined()) return t;
    for (auto& known : operands)
      if (known.host.is_same(t)) return known.device;
    for (auto& [_, pair] : storages)
      if (pair.second.is_alias_of(t.storage())) return over(pair.first, t);
    auto& s = t.storage();
    c10::DataPtr kept{s.mutable_data(), new Storage(s), [](void* p) { delete static_cast<Storage*>(p); }, Device(c10::kCPU)};
    auto made = storage_of(on_device(std::move(kept), s.nbytes(), device->index()), s.nbytes(), device_memory);
    storages[made.unsafeGetStorageImpl()] = {made, s};
    return over(made, t);
  }
};

template <class F>
void each_tensor(IValue& value, F change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++)
      if (IValue item = list.get(i); item.isTensor()) list.set(i, change(item.toTensor()));
    value = list;
  }
}

// As tensor cores do, 16-bit products add up in fp32. Most CPUs are also many times faster at that.
const std::set<std::string> PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"};

// Returns the operands' type if they have the same 16-bit one, and are now in fp32.
std::optional<c10::ScalarType> upcast(torch::jit::Stack& stack, size_t first) {
  auto type = stack[first].toTensor().scalar_type();
  if (type != c10::kHalf && type != c10::kBFloat16) return std::nullopt;
  for (size_t i = first; i < stack.size(); i++)
    if (stack[i].isTensor() && stack[i].toTensor().scalar_type() != type) return std::nullopt;
  for (size_t i = first; i < stack.size(); i++)
    if (stack[i].isTensor()) stack[i] = stack[i].toTensor().to(c10::kFloat);
  return type;
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto& schema = op.schema();
  Call call{schema.name().substr(schema.name().find("::") + 2), op.hasTag(at::Tag::pointwise)};
  auto& arguments = schema.arguments();
  size_t first = stack->size() - arguments.size();
  for (size_t i = 0; i < arguments.size(); i++) {
    auto& value = (*stack)[first + i];
    each_tensor(value, [&](const Tensor& t) { return call.lower(t, arguments[i]); });
    if (value.isDevice()) {
      call.device = Device(CUDA, resolved(value.toDevice().index()));
      value = Device(c10::kCPU);
    }
  }
  if (!call.device) call.device = Device(CUDA, current);
  for (size_t i = 0; i < arguments.size(); i++)
    if (auto& value = (*stack)[first + i]; arguments[i].name() == "generator") {
      auto generator = value.isNone() ? default_generator(call.device->index()) : value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      value = generator.get<Random>()->inner;
    }
  S.counters[KERNELS]++;
  catch_up(call.device->index());
  if (WAITS.count(call.name)) wait_for_stream(("sync:" + call.name).c_str(), call.device->index());
  {
    OnCpu below;
    auto half = PRODUCTS.count(call.name) && schema.overload_name().empty() ? upcast(*stack, first) : std::nullopt;
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
    if (half) stack->back() = stack->back().toTensor().to(*half);
  }
  call.keep_resizes();
  for (size_t i = first; i < stack->size(); i++) each_tensor((*stack)[i], [&](const Tensor& t) { return call.raise(t); });
}
}  // namespace simulated
