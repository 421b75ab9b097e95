// `silu(gate) * value` and its gradient, each in one pass. A row holds its gates, then its values.
#pragma once
#include "decode.h"

// Within 3e-7 of its value: 2 to the nearest whole power, times a Taylor series for the rest.
inline Floats sigmoid(Floats x) {
  x = x < -87 ? Floats{} + 87 : x > 87 ? Floats{} - 87 : -x;
  const Floats shifted = x * 1.44269504f + 0x1.8p23f, whole = shifted - 0x1.8p23f;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;  // ln 2, in two parts
  Floats series = rest * (1.f / 720) + 1.f / 120;
#pragma GCC unroll 5
  for (float factor : {1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + factor;
  return 1 / (1 + (Floats)((Bits)series + ((Bits)shifted << 23)));
}

// With a `grad` the result is the gradient of `raised`. `width` is a multiple of LANES.
template <class T> void swiglu(const T *raised, const T *grad, T *result, int64_t rows, int64_t width, int64_t threads) {
  auto read = [](const T *p) { return numbers<sizeof(T) == 4 ? FP32 : BF16>((const char *)p); };
#pragma omp parallel for num_threads(threads) if (rows * width > 1 << 15)
  for (int64_t row = 0; row < rows; row++)
    for (int64_t narrow = row * width, wide = 2 * narrow; narrow < (row + 1) * width; narrow += LANES, wide += LANES) {
      const Floats gate = read(raised + wide), value = read(raised + wide + width), open = sigmoid(gate);
      if (!grad) {
        put(result + narrow, gate * open * value);
        continue;
      }
      const Floats passed = read(grad + narrow) * open;
      put(result + wide, passed * value * (1 + gate * (1 - open)));
      put(result + wide + width, passed * gate);
    }
}
