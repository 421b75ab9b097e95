// Multiplying few rows as dot products, which reads the weights once, in the order of memory, and packs nothing.
#pragma once
#include "tasks.h"

constexpr int DOT_ROWS = LANES == 16 ? 6 : 3, DOT_COLUMNS = 4;
typedef float Four __attribute__((vector_size(16)));

// Whether a row of this many values is whole vectors, and `DOT_COLUMNS` of them fit the scratch.
template <class T> bool suits_dots(int64_t depth) {
  return depth * sizeof(T) % (4 * LANES) == 0 && depth * sizeof(T) * DOT_COLUMNS <= 4 * BLOCK_WORDS;
}

inline Floats zipped_sum(Floats a, Floats b) {
  Words low, high;
  zip((Words)a, (Words)b, low, high);
  return (Floats)low + (Floats)high;
}

inline Four lane_sums(Floats a, Floats b, Floats c, Floats d) {
  const Floats all = zipped_sum(zipped_sum(a, c), zipped_sum(b, d));
  const Four *parts = (const Four *)&all;
  if constexpr (LANES == 16) return (parts[0] + parts[2]) + (parts[1] + parts[3]);
  return parts[0] + parts[1];
}

struct Dots {
  const char *left[DOT_ROWS], *right[DOT_COLUMNS];
  const char *ahead;  // the weights that come next, of which each round fetches `step` bytes
  int64_t step, bytes;
  float *sums;
  int64_t stride;
  bool adds;
};

// With `UPCASTS`, the weights are bf16 and the inputs fp32.
template <class T, bool UPCASTS, int ROWS, int LINES> void dot_tile(Dots &given) {
  const Dots dots = given;
  Floats sums[ROWS][DOT_COLUMNS] = {};
  const char *ahead = dots.ahead;
  for (int64_t at = 0; at < dots.bytes; at += 4 * LANES, ahead += dots.step) {
#pragma GCC unroll 4
    for (int line = 0; line < LINES; line++) __builtin_prefetch(ahead + 64 * line, 0, 2);
    Words left[ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) left[i] = load<Words>(dots.left[i] + at);
#pragma GCC unroll 4
    for (int j = 0; j < DOT_COLUMNS; j++) {
      Words right = UPCASTS ? (Words)unpack<BF16>(dots.right[j] + at / 2) : load<Words>(dots.right[j] + at);
#pragma GCC unroll 6
      for (int i = 0; i < ROWS; i++) sums[i][j] = add_product(sums[i][j], left[i], right, T());
    }
  }
  given.ahead = ahead;
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++) {
    float *place = dots.sums + i * dots.stride;
    const Four sum = lane_sums(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
    store(place, dots.adds ? sum + load<Four>(place) : sum);
  }
}

// Computes a task of `inputs @ stack[expert].T` into `scratch.sums`.
template <class T>
void multiply_dots(const Stack &inputs, const Stack &stack, int64_t expert, const Task &task, bool adds,
                   Scratch &scratch) {
#define TILES(U, L) {dot_tile<T, U, 1, L>, dot_tile<T, U, 2, L>, dot_tile<T, U, 3, L>, \
                     dot_tile<T, U, std::min(4, DOT_ROWS), L>, dot_tile<T, U, std::min(5, DOT_ROWS), L>, \
                     dot_tile<T, U, DOT_ROWS, L>}
  constexpr bool IS_FP32 = sizeof(T) == 4;
  static constexpr void (*tiles[2][3][6])(Dots &) = {{TILES(false, 1), TILES(false, 2), TILES(false, 4)},
                                                     {TILES(IS_FP32, 1), TILES(IS_FP32, 2), TILES(IS_FP32, 4)}};
#undef TILES
  const int64_t depth = inputs.columns, bytes = depth * sizeof(T), count = ceil_div(task.rows, DOT_ROWS);
  const int64_t height = ceil_div(task.rows, count), block = DOT_COLUMNS * depth * BITS[stack.element] / 8;
  const int64_t step = stack.row_stride * DOT_COLUMNS <= block + 512 ? ceil_div(block, count * bytes / (4 * LANES)) : 0;
  const bool upcasts = IS_FP32 && stack.element == BF16;
  const auto &tile = tiles[upcasts][(step > 64) + (step > 128)];
  Dots dots = {{}, {}, nullptr, step, bytes, nullptr, round_up(task.columns, PANEL<T>), adds};
  for (int64_t column = 0; column < task.columns; column += DOT_COLUMNS) {
    for (int j = 0; j < DOT_COLUMNS; j++) {
      const int64_t row = std::min(task.first + column + j, stack.rows - 1);  // sums past the last are not used
      T *buffer = (T *)scratch.right + j * depth;
      dots.right[j] =
          upcasts ? stack.at(expert, row, 0) : (const char *)read_row(stack, expert, row, 0, depth, depth, buffer);
    }
    dots.ahead = stack.at(expert, task.first + column, 0) + std::max<int64_t>(block, 8192);
    for (int64_t row = 0; row < task.rows; row += height) {
      const int64_t rows = std::min(height, task.rows - row);
      for (int64_t i = 0; i < rows; i++) dots.left[i] = inputs.at(0, task.top + row + i, 0);
      dots.sums = scratch.sums + row * dots.stride + column;
      tile[rows - 1](dots);
    }
  }
}
