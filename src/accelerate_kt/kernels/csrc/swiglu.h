// `silu(gate) * up` and its gradient, each in one pass. A row of `gate_up` holds `gate`, then `up`.
#pragma once
#include "tasks.h"

// The sigmoid, within 3e-7 of its value: 2 to the nearest whole power, times a Taylor series for the rest.
inline Floats sigmoid(Floats x) {
  x = x < -87 ? Floats{} + 87 : x > 87 ? Floats{} - 87 : -x;
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = rest * (1.f / 720) + 1.f / 120;
#pragma GCC unroll 5
  for (float factor : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + factor;
  return 1 / (1 + (Floats)((Bits)series + ((Bits)shifted << 23)));
}

template <class T> Floats read(const T *from) { return unpack<sizeof(T) == 4 ? FP32 : BF16>((const char *)from); }

// `width` is a multiple of LANES.
template <class T>
void swiglu_rows(const T *gate_up, T *result, int64_t rows, int64_t width, Scratch *scratches, int64_t threads) {
  run_evenly(rows, (1 << 14) / width, scratches, threads, [=](int64_t row, int64_t end) {
    for (; row < end; row++)
      for (int64_t out = row * width, in = 2 * out; out < (row + 1) * width; out += LANES, in += LANES) {
        const Floats gate = read(gate_up + in);
        put(result + out, gate * sigmoid(gate) * read(gate_up + in + width));
      }
  });
}

// `grad` is that of the result times each row's scale.
template <class T>
void swiglu_rows_backward(const T *gate_up, const float *scales, const T *grad, T *grad_gate_up, float *grad_scales,
                          int64_t rows, int64_t width, Scratch *scratches, int64_t threads) {
  auto one_row = [=](int64_t row) {
    Floats sums = {};
    const float scale = scales[row];
    for (int64_t out = row * width, in = 2 * out; out < (row + 1) * width; out += LANES, in += LANES) {
      const Floats gate = read(gate_up + in), up = read(gate_up + in + width), open = sigmoid(gate);
      const Floats opened = read(grad + out) * open, passed = opened * scale;
      sums += opened * gate * up;
      put(grad_gate_up + in, passed * up * (1 + gate * (1 - open)));
      put(grad_gate_up + in + width, passed * gate);
    }
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    grad_scales[row] = sum;
  };
  run_evenly(rows, (1 << 14) / width, scratches, threads, [&](int64_t row, int64_t end) {
    while (row < end) one_row(row++);
  });
}
