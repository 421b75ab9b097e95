// Multiplying a block of bf16 in AMX's tiles, each 16 rows of 16 words.
#pragma once
#include "panels.h"

// Without AMX these are named, and never called.
void gather_tiles(const Stack &inputs, int64_t top, int64_t count, int64_t deepest, int32_t *tiles);
void transpose_to_tiles(const int32_t *panels, int64_t words, int64_t count, int32_t *tiles);
void multiply_tiles(const int32_t *left, int64_t rows, int64_t words, int64_t columns, bool adds, Scratch &scratch,
                    Prefetch = {});

#ifdef __AMX_BF16__
constexpr int64_t TILE_WORDS = 16 * 16;

// Copies `count` rows from `top`, as [blocks of `deepest` columns][16 rows][16 words][a tile].
void gather_tiles(const Stack &inputs, int64_t top, int64_t count, int64_t deepest, int32_t *tiles) {
  const int64_t height = round_up(count, 16);
  for (int64_t row = 0; row < count; row++) {
    const char *from = inputs.at(0, top + row, 0), *soon = inputs.at(0, top + std::min(row + 2, count - 1), 0);
    for (int64_t done = 0; done < inputs.columns; done += deepest) {
      const int64_t depth = std::min(deepest, inputs.columns - done);
      int32_t *to = tiles + done / 2 * height + row / 16 * 16 * words_of<bf16>(depth) + row % 16 * 16;
      for (int64_t rest = depth; rest > 0; rest -= 32, from += 64, soon += 64, to += TILE_WORDS) {
        __builtin_prefetch(soon, 0, 2);
        store(to, _mm512_maskz_loadu_epi16(rest < 32 ? (1u << rest) - 1 : ~0u, from));
      }
    }
  }
}

// The `count` columns of some panels become the rows of tiles.
void transpose_to_tiles(const int32_t *panels, int64_t words, int64_t count, int32_t *tiles) {
  for (int64_t column = 0; column < count; column += 16)
    for (int64_t word = 0; word < words; word += 16, tiles += TILE_WORDS) {
      Words square[16];
#pragma GCC unroll 16
      for (int i = 0; i < 16; i++)
        square[i] = load<Words>(panels + (column / 32 * words + word + i) * 32 + column % 32);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < 16; i++) store(tiles + 16 * i, square[i]);
    }
}

// Tiles 0 to 3 hold sums, 4 and 5 rows, and 6 and 7 the panel. Rows are streamed past the cache that keeps the panel.
template <bool IS_TALL, bool IS_WIDE>
void multiply_square(const int32_t *left, const int32_t *panel, int64_t words, float *sums, int64_t stride, bool adds,
                     Prefetch &ahead, int64_t lines) {
#define EACH_SUM(DO)                                    \
  DO(0, sums);                                          \
  if constexpr (IS_WIDE) DO(1, sums + 16);              \
  if constexpr (IS_TALL) DO(2, sums + 16 * stride);     \
  if constexpr (IS_TALL && IS_WIDE) DO(3, sums + 16 * stride + 16)
#define START(tile, place) \
  do { if (adds) _tile_stream_loadd(tile, place, 4 * stride); else _tile_zero(tile); } while (0)
#define FINISH(tile, place) _tile_stored(tile, place, 4 * stride)
  EACH_SUM(START);
  Prefetch next = ahead;
  for (int64_t word = 0; word < words; word += 16, left += TILE_WORDS, panel += 2 * TILE_WORDS) {
    _tile_stream_loadd(4, left, 64);
    _tile_loadd(6, panel, 128);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (IS_WIDE) _tile_loadd(7, panel + 16, 128);
    if constexpr (IS_WIDE) _tile_dpbf16ps(1, 4, 7);
    if constexpr (IS_TALL) _tile_stream_loadd(5, left + 16 * words, 64);
    if constexpr (IS_TALL) _tile_dpbf16ps(2, 5, 6);
    if constexpr (IS_TALL && IS_WIDE) _tile_dpbf16ps(3, 5, 7);
    for (int64_t line = 0; line < lines && next.rows; line++) next.fetch_line();
  }
  ahead = next;
  EACH_SUM(FINISH);
}

// Multiplies the tiles at `left` by the panels in `scratch.right`, into `scratch.sums`.
// Sums past the last row mean nothing.
void multiply_tiles(const int32_t *left, int64_t rows, int64_t words, int64_t columns, bool adds, Scratch &scratch,
                    Prefetch ahead) {
  static constexpr struct {
    uint8_t palette[16] = {1};
    uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  } shapes;
  static constexpr decltype(&multiply_square<0, 0>) squares[2][2] = {{multiply_square<0, 0>, multiply_square<0, 1>},
                                                                     {multiply_square<1, 0>, multiply_square<1, 1>}};
  // oneDNN shapes the same tiles in its own way.
  // GCC's tile functions do not say which memory they read, hence the clobber.
  asm volatile("ldtilecfg %0" : : "m"(shapes) : "memory");
  const int64_t stride = round_up(columns, 32);
  const int64_t lines = ceil_div(ahead.rows * ahead.lines, stride / 32 * ceil_div(rows, 32) * words / 16);
  for (int64_t column = 0; column < columns; column += 32)
    for (int64_t row = 0; row < rows; row += 32)
      squares[rows - row > 16][columns - column > 16](left + row * words, scratch.right + column * words, words,
                                                      scratch.sums + row * stride + column, stride, adds, ahead, lines);
  asm volatile("tilerelease" : : : "memory");
}
#endif
