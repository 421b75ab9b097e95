// LoRA's factors as PEFT stores them: transposing B for many tokens, and reading both where they lie for a few.
#pragma once
#include "tasks.h"

// `to[column][row] = from[row][column] * scale`
inline void transpose_scaled(const float *from, float *to, int64_t rows, int64_t columns, float scale,
                             Scratch *scratches, int64_t threads) {
  constexpr int64_t SIDE = 4 * LANES;
  const int64_t across = ceil_div(columns, SIDE);
  run_evenly(ceil_div(rows, SIDE) * across, 8, scratches, threads, [&](int64_t block, int64_t end) {
    for (; block < end; block++)
      for (int64_t top = block / across * SIDE, low = std::min(rows, top + SIDE); top < low; top += LANES)
        for (int64_t left = block % across * SIDE, right = std::min(columns, left + SIDE); left < right;
             left += LANES) {
          if (top + LANES > rows || left + LANES > columns) {
            for (int64_t row = top; row < std::min(rows, top + LANES); row++)
              for (int64_t column = left; column < std::min(columns, left + LANES); column++)
                to[column * rows + row] = from[row * columns + column] * scale;
            continue;
          }
          Words square[LANES];
#pragma GCC unroll 16
          for (int i = 0; i < LANES; i++) square[i] = (Words)(load<Floats>(from + (top + i) * columns + left) * scale);
          transpose(square);
#pragma GCC unroll 16
          for (int i = 0; i < LANES; i++) store(to + (left + i) * rows + top, square[i]);
        }
  });
}

// A factor of [experts, rank, length]. Strides are in values.
struct Factor {
  const float *values;
  int64_t stride, rank_stride, step, length;
};

template <class T> float dot(const T *inputs, const float *factor, int64_t step, int64_t length) {
  Floats sums = {};
  int64_t at = 0;
  for (; step == 1 && at + LANES <= length; at += LANES)
    sums += unpack<sizeof(T) == 4 ? FP32 : BF16>((const char *)(inputs + at)) * load<Floats>(factor + at);
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
  for (; at < length; at++) sum += widened(inputs[at]) * factor[at * step];
  return sum;
}

// Adds `inputs[row] @ a[e].T @ b[e]`, with `e = experts[row]`, times `scales[row]` to `sums[order[row]]`.
template <class T>
void add_low_rank(const Stack &inputs, const Factor a, const Factor b, int64_t rank, const int64_t *experts,
                  const float *scales, const int64_t *order, float *sums, Scratch *scratches, int64_t threads) {
  const int64_t rows = inputs.rows;
  std::vector<float> low(rows * rank);
  run_evenly(rows * rank, 8, scratches, threads, [&](int64_t at, int64_t end) {
    for (; at < end; at++) {
      const float *factor = a.values + experts[at / rank] * a.stride + at % rank * a.rank_stride;
      low[at] = dot((const T *)inputs.at(0, at / rank, 0), factor, a.step, a.length) * scales[at / rank];
    }
  });
  // All rows at each column, since in PEFT's B the experts share their cache lines.
  run_evenly(ceil_div(b.length, 16), 4, scratches, threads, [&](int64_t first, int64_t end) {
    for (int64_t column = 16 * first; column < std::min(16 * end, b.length); column++)
      for (int64_t row = 0; row < rows; row++) {
        const float *factor = b.values + experts[row] * b.stride + column * b.step, *own = &low[row * rank];
        float sum = 0;
        for (int64_t r = 0; r < rank; r++) {
          __builtin_prefetch(factor + r * b.rank_stride + 4 * b.step, 0, 2);
          sum += own[r] * factor[r * b.rank_stride];
        }
        sums[order[row] * b.length + column] += sum;
      }
  });
}
