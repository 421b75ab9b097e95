// What the simulated devices share: counters, pinned memory and the copies that are under way.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

namespace simulated {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;
using Lock = std::lock_guard<std::recursive_mutex>;
constexpr int MAX_DEVICES = 8;
constexpr auto CUDA = c10::DeviceType::CUDA;

// In the order of `Counters` in counters.py.
enum Counter { ALLOCATED, PEAK, H2D_BYTES, H2D_COPIES, D2H_BYTES, D2H_COPIES, SYNCS, PINNED, KERNELS, CAP, COUNTERS };
using Clock = std::map<int64_t, int64_t>;  // for each stream, the last piece of its work known to have come before

struct Span {
  const char *start, *end;
  explicit Span(const Tensor& t) : start(static_cast<const char*>(t.const_data_ptr())), end(start + t.nbytes()) {}
  bool overlaps(const Span& other) const { return start < other.end && other.start < end; }
};

// Part of a non-blocking copy, which happens as late as CUDA allows.
struct Late {
  int64_t stream, tick;
  Span host;
  bool is_on_device;  // then a kernel that is ordered after it sees it too, and not only a host that waits
  std::function<void()> finish;
};

struct State {
  std::recursive_mutex mutex;
  std::atomic<int64_t> counters[COUNTERS] = {};
  std::atomic<int64_t> used[MAX_DEVICES] = {};
  std::map<const char*, size_t> pinned;
  std::map<int64_t, Clock> clocks;
  std::vector<Late> late;
  int64_t ticks = 0, streams = 0;
  int devices = 1;
  void (*listener)(const char*, int64_t) = nullptr;
};
State& S = *new State;  // never destroyed, since tensors outlive static destructors
thread_local DeviceIndex current = 0;
thread_local int64_t current_streams[MAX_DEVICES] = {};

DeviceIndex resolved(DeviceIndex index) {
  TORCH_CHECK(index < S.devices, "CUDA error: invalid device ordinal ", int(index));
  return index < 0 ? current : index;
}
int64_t key(DeviceIndex index, int64_t stream) { return stream * MAX_DEVICES + index; }
int64_t key(const c10::Stream& stream) { return key(stream.device_index(), stream.id()); }
void tell(const char* what, int64_t bytes) { if (S.listener) S.listener(what, bytes); }
}  // namespace simulated
