// Packing a block of a matrix, dequantized, into the order in which it is multiplied.
#pragma once
#include "dequantize.h"

#ifdef __AMX_BF16__
template <class T> constexpr bool ON_AMX = sizeof(T) == 2;
constexpr int64_t LEFT_WORDS = 1 << 20;
#else
template <class T> constexpr bool ON_AMX = false;
constexpr int64_t LEFT_WORDS = 1 << 16;
#endif

// A word is 32 bits along the summed dimension: one fp32 or two bf16. A panel is [words][PANEL columns].
template <class T> constexpr int PANEL = LANES * (ON_AMX<T> ? 2 : TILE_VECTORS);
constexpr int64_t BLOCK_WORDS = 1 << 16, WIDEST = 256, DEEPEST = 512, TALLEST = 768;

struct alignas(64) Scratch {  // one thread's working memory
  int32_t right[BLOCK_WORDS], rows[16][DEEPEST + 16];
  float sums[TALLEST * WIDEST];
  int32_t left[LEFT_WORDS];
  int64_t left_top;  // the first row of the inputs that `left` holds
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// AMX takes 16 words at a time, so there a panel ends in zeros.
template <class T> int64_t words_of(int64_t depth) {
  return round_up(ceil_div(depth, 4 / sizeof(T)), ON_AMX<T> ? 16 : 1);
}

// The weights that a thread will need next. They are fetched while it multiplies, a cache line at a time.
struct Prefetch {
  const char *row = nullptr;
  int64_t rows = 0, row_stride = 0, lines = 0, line = 0;

  Prefetch() = default;
  Prefetch(const Stack &stack, int64_t expert, int64_t top, int64_t height, int64_t first, int64_t width)
      : row(stack.at(expert, top, first)), rows(height), row_stride(stack.row_stride),
        lines(ceil_div(width * BITS[stack.element] / 8 + uintptr_t(row) % 64, 64)) {}

  void fetch_line() {
    __builtin_prefetch(row + 64 * line, 0, 2);
    if (++line >= lines) line = 0, row += row_stride, rows--;
  }
};

__attribute__((always_inline)) inline void transpose(Words (&square)[LANES]) {
  Words zipped[LANES];
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {  // zipping the two halves log(n) times transposes
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) zip(square[i], square[i + LANES / 2], zipped[2 * i], zipped[2 * i + 1]);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = zipped[i];
  }
}

// A vector of words from one row of fp32, or from two of bf16.
template <class T> Words interleaved(const T *const *rows, int64_t column) {
  if constexpr (sizeof(T) == 4) return load<Words>(rows[0] + column);
  else return from_halves(rows[0] + column) | from_halves(rows[1] + column) << 16;
}

// Packs panels of `depth` rows from `top` and `count` columns from `first`, when rows are summed over.
template <class T>
void pack_rows(const Stack &stack, int64_t expert, int64_t top, int64_t depth, int64_t first, int64_t count,
               int32_t *panels, Scratch &scratch) {
  constexpr uint64_t PAIR = 4 / sizeof(T), WIDTH = PANEL<T>;
  const int64_t words = words_of<T>(depth), padded = round_up(count, WIDTH);
  for (int64_t word = 0; word < words; word++) {
    const T *rows[PAIR];
    for (int i = 0; i < PAIR; i++) {
      const char *soon = stack.at(expert, std::min<int64_t>(top + word * PAIR + i + AHEAD, stack.rows - 1), first);
      for (int64_t byte = 0; byte < count * BITS[stack.element] / 8; byte += 64) __builtin_prefetch(soon + byte);
      rows[i] = read_row(stack, expert, top + word * PAIR + i, first, count, padded, (T *)scratch.rows[i]);
    }
    for (int64_t column = 0; column < padded; column += LANES)
      store(panels + (column / WIDTH * words + word) * WIDTH + column % WIDTH, interleaved(rows, column));
  }
}

// The same when columns are summed over: `count` rows from `top` become the panels' columns.
template <class T>
void pack_columns(const Stack &stack, int64_t expert, int64_t first, int64_t depth, int64_t top, int64_t count,
                  int32_t *panels, Scratch &scratch) {
  constexpr int PAIR = 4 / sizeof(T), WIDTH = PANEL<T>;
  const int64_t words = words_of<T>(depth), padded = round_up(words, LANES) * PAIR;
  const int64_t filled = count <= LANES ? LANES : round_up(count, WIDTH);
  for (int64_t column = 0; column < filled; column += LANES) {
    const T *rows[LANES];
    for (int i = 0; i < LANES; i++)
      rows[i] = read_row(stack, expert, top + column + i, first, depth, padded, (T *)scratch.rows[i]);
    int32_t *to = panels + column / WIDTH * words * WIDTH + column % WIDTH;
    for (int64_t word = 0; word < words; word += LANES) {
      Words square[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) square[i] = load<Words>(rows[i] + word * PAIR);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++)
        if (ON_AMX<T> || word + i < words) store(to + (word + i) * WIDTH, square[i]);
    }
  }
}
