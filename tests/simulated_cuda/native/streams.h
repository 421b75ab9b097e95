// Streams and events. Kernels run at once. Only non-blocking copies with pinned memory finish late.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "state.h"

namespace simulated {
// Finishes the chosen copies among those that come before `clock`, or among all if that is null.
void finish_copies(const Clock* clock, const std::function<bool(const Late&)>& is_chosen) {
  std::vector<Late> due;
  {
    Lock lock(S.mutex);
    std::vector<Late> rest;
    for (auto& work : S.late) {
      bool is_due = !clock || (clock->count(work.stream) && work.tick <= clock->at(work.stream));
      (is_due && is_chosen(work) ? due : rest).push_back(std::move(work));
    }
    S.late = std::move(rest);
  }
  for (auto& work : due) work.finish();
}

Clock clock_of(int64_t stream) {
  Lock lock(S.mutex);
  return S.clocks[stream];
}

// The host waits. With a reason, the wait is counted.
void wait_for(const char* why, const Clock* clock) {
  finish_copies(clock, [](const Late&) { return true; });
  if (why) S.counters[SYNCS]++, tell(why, 0);
}

void wait_for_stream(const char* why, DeviceIndex index) {
  auto clock = clock_of(key(index, current_streams[index]));
  wait_for(why, &clock);
}

// Before work on the current stream: it sees earlier uploads, and earlier copies that involve the host's `span`.
void catch_up(DeviceIndex index, const Span* span = nullptr) {
  if (Lock lock(S.mutex); S.late.empty()) return;
  auto clock = clock_of(key(index, current_streams[index]));
  finish_copies(&clock, [&](const Late& work) { return work.is_on_device || (span && span->overlaps(work.host)); });
}

void finish_late(DeviceIndex index, Span host, bool is_on_device, std::function<void()> finish) {
  Lock lock(S.mutex);
  auto stream = key(index, current_streams[index]);
  S.late.push_back({stream, S.clocks[stream][stream] = ++S.ticks, host, is_on_device, std::move(finish)});
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(DeviceIndex i, int64_t id) { return c10::Stream(c10::Stream::UNSAFE, Device(CUDA, i), id); }
  c10::DeviceType type() const override { return CUDA; }
  Device getDevice() const override { return {CUDA, current}; }
  void setDevice(Device d) const override { current = resolved(d.index()); }
  void uncheckedSetDevice(Device d) const noexcept override { if (d.has_index()) current = d.index(); }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  DeviceIndex deviceCount() const noexcept override { return S.devices; }
  c10::Stream getStream(Device d) const override { auto i = resolved(d.index()); return stream(i, current_streams[i]); }
  c10::Stream getDefaultStream(Device d) const override { return stream(resolved(d.index()), 0); }
  c10::Stream getNewStream(Device d, int) const override { Lock lock(S.mutex); return stream(resolved(d.index()), ++S.streams); }
  c10::Stream getStreamFromGlobalPool(Device d, bool) const override { return getNewStream(d, 0); }
  c10::Stream exchangeStream(c10::Stream s) const override {
    return stream(s.device_index(), std::exchange(current_streams[s.device_index()], s.id()));
  }
  void record(void** event, const c10::Stream& s, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = clock_of(key(s));
  }
  void block(void* event, const c10::Stream& s) const override {
    if (!event) return;
    Lock lock(S.mutex);
    auto& clock = S.clocks[key(s)];
    for (auto [other, tick] : *static_cast<Clock*>(event)) clock[other] = std::max(clock[other], tick);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Clock*>(event); }
  bool queryEvent(void* event) const override { if (event) wait_for(nullptr, static_cast<Clock*>(event)); return true; }
  bool queryStream(const c10::Stream& s) const override { auto c = clock_of(key(s)); wait_for(nullptr, &c); return true; }
  void synchronizeEvent(void* event) const override { if (event) wait_for("sync:event", static_cast<Clock*>(event)); }
  void synchronizeStream(const c10::Stream& s) const override { auto c = clock_of(key(s)); wait_for("sync:stream", &c); }
  void synchronizeDevice(DeviceIndex) const override { wait_for("sync:device", nullptr); }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 1; }
};
}  // namespace simulated
