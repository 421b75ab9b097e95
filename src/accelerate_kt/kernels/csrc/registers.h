// Multiplying a block in vector registers.
#pragma once
#include "tasks.h"

constexpr int TILE_ROWS = 6;

struct Tile {
  const int32_t *left[TILE_ROWS], *panel;
  int64_t word_stride, words;
  float *sums;  // padded to whole vectors
  int64_t stride;
  bool adds;
};

template <class T, int ROWS, int VECTORS> void multiply_tile(const Tile &given, Prefetch &ahead) {
  const Tile tile = given;
  Floats sums[ROWS][VECTORS] = {};
  const int32_t *panel = tile.panel, *end = panel + tile.words * PANEL<T>;
  int64_t offset = 0;
  auto add_word = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) {
      Words factor = Words{} + load<int32_t>(tile.left[i] + offset);
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++)
        sums[i][j] = add_product(sums[i][j], factor, load<Words>(panel + j * LANES), T());
    }
    offset += tile.word_stride, panel += PANEL<T>;
  };
  Prefetch next = ahead;
  while (panel < end && next.rows) {
    next.fetch_line();
    add_word();
  }
  ahead = next;
  while (panel < end) add_word();
#pragma GCC unroll 6
  for (int i = 0; i < ROWS; i++)
#pragma GCC unroll 4
    for (int j = 0; j < VECTORS; j++) {
      float *place = tile.sums + i * tile.stride + j * LANES;
      store(place, tile.adds ? sums[i][j] + load<Floats>(place) : sums[i][j]);
    }
}

#define TILES(V) {multiply_tile<T, 1, V>, multiply_tile<T, 2, V>, multiply_tile<T, 3, V>, \
                  multiply_tile<T, 4, V>, multiply_tile<T, 5, V>, multiply_tile<T, 6, V>}
template <class T>
constexpr void (*TILES_BY_SIZE[2][TILE_ROWS])(const Tile &, Prefetch &) = {TILES(1), TILES(TILE_VECTORS)};
#undef TILES

constexpr int64_t STRIP_WORDS = 32, WIDEST_STRIP = BLOCK_WORDS / STRIP_WORDS / 4;

// Computes a task of `inputs @ stack[expert]` for few rows, into `scratch.sums`. It reads the weights in the order of
// memory, a strip of whole rows at a time, and packs each small panel just before its use, while it fetches the next
// strip.
template <class T>
void multiply_strips(const Stack &inputs, const Stack &stack, int64_t expert, const Task &task, bool adds,
                     Scratch &scratch) {
  constexpr int64_t PAIR = 4 / sizeof(T), WIDTH = PANEL<T>, DEPTH = STRIP_WORDS * PAIR;
  const int64_t padded = round_up(task.columns, WIDTH), height = ceil_div(task.rows, ceil_div(task.rows, TILE_ROWS));
  const bool upcasts = sizeof(T) == 4 && stack.element == BF16 && padded == task.columns;  // as it packs
  for (int64_t done = 0; done < stack.rows; done += DEPTH) {
    const int64_t words = words_of<T>(std::min(DEPTH, stack.rows - done)), next = std::min(done + DEPTH, stack.rows);
    const T *rows[DEPTH];
    for (int64_t i = 0; i < words * PAIR; i++)
      rows[i] = upcasts ? (const T *)stack.at(expert, done + i, task.first)
                        : read_row(stack, expert, done + i, task.first, task.columns, padded,
                                   (T *)scratch.right + i * padded);
    Prefetch ahead(stack, expert, next, std::min(DEPTH, stack.rows - next), task.first, task.columns);
    const int64_t lines = ceil_div(ahead.rows * ahead.lines, padded / WIDTH * ceil_div(task.rows, height));
    Tile tile = {{}, scratch.left, 1, words, nullptr, padded, adds || done};
    for (int64_t column = 0; column < padded; column += WIDTH) {
      for (int64_t word = 0; word < words; word++)
#pragma GCC unroll 4
        for (int64_t at = 0; at < WIDTH; at += LANES)
          store(scratch.left + word * WIDTH + at,
                upcasts ? (Words)unpack<BF16>((const char *)rows[word] + 2 * (column + at))
                        : interleaved(rows + word * PAIR, column + at));
      for (int64_t row = 0; row < task.rows; row += height) {
        const int64_t count = std::min(height, task.rows - row);
        for (int64_t i = 0; i < count; i++) tile.left[i] = (const int32_t *)inputs.at(0, task.top + row + i, done);
        tile.sums = scratch.sums + row * padded + column;
        TILES_BY_SIZE<T>[1][count - 1](tile, ahead);
        for (int64_t line = words; line < lines && ahead.rows; line++) ahead.fetch_line();
      }
    }
  }
}

// Multiplies the rows that `left_row` points to by the panels in `scratch.right`, into `scratch.sums`.
template <class T, class LeftRow>
void multiply_block(LeftRow left_row, int64_t word_stride, int64_t rows, int64_t words, int64_t columns, bool adds,
                    Scratch &scratch, Prefetch ahead = {}) {
  Tile tile = {{}, nullptr, word_stride, words, nullptr, round_up(columns, PANEL<T>), adds};
  for (int64_t row = 0, height; row < rows; row += height) {
    const int64_t rest = rows - row;
    height = rest <= TILE_ROWS ? rest : rest < 2 * TILE_ROWS ? rest / 2 : TILE_ROWS;  // a very low tile is slow
    for (int64_t i = 0; i < height; i++) tile.left[i] = left_row(row + i);
    for (int64_t i = height; word_stride == 1 && i < std::min(rest, height + TILE_ROWS); i++)
      for (int64_t word = 0; word < std::min<int64_t>(words, 64); word += 16)  // the CPU takes it from there
        __builtin_prefetch(left_row(row + i) + word, 0, 2);
    for (int64_t column = 0; column < columns; column += PANEL<T>) {
      tile.panel = scratch.right + column * words, tile.sums = scratch.sums + row * tile.stride + column;
      TILES_BY_SIZE<T>[columns > LANES][height - 1](tile, ahead);
    }
  }
}
