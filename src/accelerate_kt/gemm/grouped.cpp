// Products for many experts in one call. Weights are decoded a cache-sized block at a time, and every thread takes
// blocks of any expert. One thread sums each result, in a fixed order, so the number of threads never changes it.
#include <omp.h>

#include <atomic>
#include <thread>
#include <vector>

#include "decode.h"
#include "swiglu.h"

// A word is 32 bits along the summed dimension: one fp32 or two bf16. A panel is [words][PANEL columns].
constexpr int PANEL = LANES * TILE_VECTORS, TILE_ROWS = 6;
constexpr int64_t BLOCK_WORDS = 1 << 16, WIDEST = 256, DEEPEST = 512, TALLEST = 768;

struct Room {  // for one thread
  int32_t right[BLOCK_WORDS], left[BLOCK_WORDS], rows[16][DEEPEST + 16];
  float sums[TALLEST * WIDEST];
};

// `inputs @ stack[expert].T`, or `inputs @ stack[expert]` if the stack's rows are summed over.
struct Term {
  Stack inputs, stack;
  int64_t sums_rows;
};

// In the inputs' type. With `order` it is in fp32, and row `i`, times any `scales[i]`, is added to its row `order[i]`.
struct Result {
  void *values;
  int64_t columns;
  const int64_t *order;
  const float *scales;
};

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The weights that a thread will need next. They are fetched while it multiplies, a cache line at a time.
struct Ahead {
  const char *row = nullptr;
  int64_t rows = 0, row_stride = 0, lines = 0, line = 0;

  Ahead() = default;
  Ahead(const Stack &stack, int64_t expert, int64_t top, int64_t height, int64_t first, int64_t width)
      : row(stack.at(expert, top, first)), rows(height), row_stride(stack.row_stride),
        lines(ceil_div(width * BITS[stack.element] / 8 + uintptr_t(row) % 64, 64)) {}
};

// Panels of `depth` rows from `top` and `count` columns from `first`, when rows are summed over.
template <class T>
void pack_rows(const Stack &stack, int64_t expert, int64_t top, int64_t depth, int64_t first, int64_t count,
               int32_t *panels, Room &room) {
  constexpr int PAIR = 4 / sizeof(T);
  const int64_t words = ceil_div(depth, PAIR), padded = ceil_div(count, PANEL) * PANEL;
  for (int64_t word = 0; word < words; word++) {
    const T *rows[PAIR];
    for (int i = 0; i < PAIR; i++) {
      const char *soon = stack.at(expert, std::min(top + word * PAIR + i + AHEAD, stack.rows - 1), first);
      for (int64_t byte = 0; byte < count * BITS[stack.element] / 8; byte += 64) __builtin_prefetch(soon + byte);
      rows[i] = read_row(stack, expert, top + word * PAIR + i, first, count, padded, (T *)room.rows[i]);
    }
    for (int64_t column = 0; column < padded; column += LANES) {
      Words packed = PAIR == 1 ? load<Words>(rows[0] + column)
                               : from_halves(rows[0] + column) | from_halves(rows[PAIR - 1] + column) << 16;
      store(panels + (column / PANEL * words + word) * PANEL + column % PANEL, packed);
    }
  }
}

// The same when columns are summed over: `count` rows from `top` become the panels' columns.
template <class T>
void pack_columns(const Stack &stack, int64_t expert, int64_t first, int64_t depth, int64_t top, int64_t count,
                  int32_t *panels, Room &room) {
  constexpr int PAIR = 4 / sizeof(T);
  const int64_t words = ceil_div(depth, PAIR), padded = ceil_div(words, LANES) * LANES * PAIR;
  const int64_t filled = count <= LANES ? LANES : ceil_div(count, PANEL) * PANEL;
  for (int64_t column = 0; column < filled; column += LANES) {
    const T *rows[LANES];
    for (int i = 0; i < LANES; i++)
      rows[i] = read_row(stack, expert, top + column + i, first, depth, padded, (T *)room.rows[i]);
    int32_t *to = panels + column / PANEL * words * PANEL + column % PANEL;
    for (int64_t word = 0; word < words; word += LANES) {
      Words square[LANES], zipped[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++) square[i] = load<Words>(rows[i] + word * PAIR);
#pragma GCC unroll 4
      for (int round = 1; round < LANES; round *= 2) {  // zipping the two halves log(n) times transposes
#pragma GCC unroll 8
        for (int i = 0; i < LANES / 2; i++) zip(square[i], square[i + LANES / 2], zipped[2 * i], zipped[2 * i + 1]);
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = zipped[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < LANES; i++)
        if (word + i < words) store(to + (word + i) * PANEL, square[i]);
    }
  }
}

struct Tile {
  const int32_t *left[TILE_ROWS], *panel;
  int64_t word_stride, words;
  float *sums;  // with room for whole vectors
  int64_t stride;
  bool adds;
};

template <class T, int ROWS, int VECTORS> void multiply_tile(const Tile &given, Ahead &ahead) {
  const Tile tile = given;
  Floats sums[ROWS][VECTORS] = {};
  const int32_t *panel = tile.panel, *end = panel + tile.words * PANEL;
  int64_t offset = 0;
  auto add_word = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) {
      Words factor = Words{} + load<int32_t>(tile.left[i] + offset);
#pragma GCC unroll 4
      for (int j = 0; j < VECTORS; j++)
        sums[i][j] = add_product(sums[i][j], factor, load<Words>(panel + j * LANES), T());
    }
    offset += tile.word_stride, panel += PANEL;
  };
  Ahead next = ahead;
  while (panel < end && next.rows) {
    __builtin_prefetch(next.row + 64 * next.line, 0, 2);
    if (++next.line >= next.lines) next.line = 0, next.row += next.row_stride, next.rows--;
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

// The rows that `left_row` points to, times the panels in `room.right`, into `room.sums`.
template <class T, class LeftRow>
void multiply_block(LeftRow left_row, int64_t word_stride, int64_t rows, int64_t words, int64_t columns, bool adds,
                    Room &room, Ahead ahead = {}) {
#define TILES(V) {multiply_tile<T, 1, V>, multiply_tile<T, 2, V>, multiply_tile<T, 3, V>, \
                  multiply_tile<T, 4, V>, multiply_tile<T, 5, V>, multiply_tile<T, 6, V>}
  static constexpr void (*tiles[2][TILE_ROWS])(const Tile &, Ahead &) = {TILES(1), TILES(TILE_VECTORS)};
  Tile tile = {{}, nullptr, word_stride, words, nullptr, ceil_div(columns, PANEL) * PANEL, adds};
  for (int64_t row = 0, height; row < rows; row += height) {
    const int64_t rest = rows - row;
    height = rest <= TILE_ROWS ? rest : rest < 2 * TILE_ROWS ? rest / 2 : TILE_ROWS;  // a very low tile is slow
    for (int64_t i = 0; i < height; i++) tile.left[i] = left_row(row + i);
    for (int64_t i = height; word_stride == 1 && i < std::min(rest, height + TILE_ROWS); i++)
      for (int64_t word = 0; word < std::min<int64_t>(words, 64); word += 16)  // the CPU takes it from there
        __builtin_prefetch(left_row(row + i) + word, 0, 2);
    for (int64_t column = 0; column < columns; column += PANEL) {
      tile.panel = room.right + column * words, tile.sums = room.sums + row * tile.stride + column;
      tiles[columns > LANES][height - 1](tile, ahead);
    }
  }
}

struct Task {
  int64_t group, top, rows, first, columns;
};

template <class T> void write(const Task &task, const Room &room, T *corner, int64_t stride) {
  for (int64_t row = 0; row < task.rows; row++) {
    const float *sums = room.sums + row * ceil_div(task.columns, PANEL) * PANEL;
    T *to = corner + row * stride, rest[LANES];
    int64_t column = 0;
    for (; column + LANES <= task.columns; column += LANES) put(to + column, load<Floats>(sums + column));
    if (column == task.columns) continue;
    put(rest, load<Floats>(sums + column));
    std::copy_n(rest, task.columns - column, to + column);
  }
}

inline void add_to_rows(const Task &task, const Room &room, const Result &result) {
  auto place = [&](int64_t row) { return (float *)result.values + result.order[task.top + row] * result.columns + task.first; };
  for (int64_t row = 0; row < task.rows; row++) {
    const float *sums = room.sums + row * ceil_div(task.columns, PANEL) * PANEL;
    const float scale = result.scales ? result.scales[task.top + row] : 1;
    float *to = place(row), *soon = place(std::min(row + AHEAD, task.rows - 1));
    int64_t column = 0;
    for (; column + LANES <= task.columns; column += LANES) {
      __builtin_prefetch(soon + column, 1);
      store(to + column, load<Floats>(to + column) + load<Floats>(sums + column) * scale);
    }
    for (; column < task.columns; column++) to[column] += sums[column] * scale;
  }
}

// `work` gets a task, and the one that the same thread will do after it, if any.
template <class Work> void run(const std::vector<Task> &tasks, Room *rooms, int64_t threads, Work work) {
  std::atomic<size_t> taken{0};
#pragma omp parallel num_threads(threads) if (tasks.size() > 1)
  for (size_t index = taken++, next; index < tasks.size(); index = next) {
    const bool looks_ahead = index + 2 * threads < tasks.size();  // not near the end, where others would sit idle
    if (looks_ahead) next = taken++;
    work(tasks[index], looks_ahead && next < tasks.size() ? &tasks[next] : nullptr, rooms[omp_get_thread_num()]);
    if (!looks_ahead) next = taken++;
  }
}

// Narrower blocks when there are too few to keep every thread busy.
inline int64_t block_width(int64_t widest, int64_t columns, int64_t blocks_of_rows, int64_t threads) {
  while (widest > 64 && blocks_of_rows * ceil_div(columns, widest) < 4 * threads) widest /= 2;
  return widest;
}

// Blocks of at most `tallest` rows, of even heights.
inline void add_tasks(std::vector<Task> &tasks, int64_t group, int64_t top, int64_t end, int64_t tallest,
                      int64_t columns, int64_t width) {
  const int64_t height = ceil_div(end - top, std::max<int64_t>(ceil_div(end - top, tallest), 1));
  for (; top < end; top += height)
    for (int64_t first = 0; first < columns; first += width)
      tasks.push_back({group, top, std::min(height, end - top), first, std::min(width, columns - first)});
}

template <class T>
void multiply(const Term *terms, int64_t term_count, const int64_t *experts, const int64_t *starts, int64_t groups,
              const Result &result, Room *rooms, int64_t threads) {
  constexpr int PAIR = 4 / sizeof(T);
  const int64_t widest = terms[0].sums_rows ? WIDEST : BLOCK_WORDS / DEEPEST, deepest = BLOCK_WORDS / widest * PAIR;
  const int64_t columns = result.columns, width = block_width(widest, columns, groups, threads);
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; group++)
    add_tasks(tasks, group, starts[group], starts[group + 1], columns <= LANES ? TALLEST / 4 : TALLEST, columns, width);
  std::vector<std::atomic<int64_t>> added(ceil_div(columns, width));  // rows, in each block of columns

  auto block_at = [&](const Task *task, int64_t done) {
    if (!task) return Ahead();
    const Stack &stack = terms[0].stack;
    const int64_t expert = experts[task->group];
    if (terms[0].sums_rows) return Ahead(stack, expert, done, std::min(deepest, stack.rows - done), task->first, task->columns);
    return Ahead(stack, expert, task->first, task->columns, done, std::min(deepest, stack.columns - done));
  };
  run(tasks, rooms, threads, [&](const Task &task, const Task *next, Room &room) {
    for (const Term *term = terms; term < terms + term_count; term++) {
      const int64_t total = term->inputs.columns;
      for (int64_t done = 0; done < total; done += deepest) {
        const int64_t depth = std::min(deepest, total - done);
        auto pack = term->sums_rows ? pack_rows<T> : pack_columns<T>;
        pack(term->stack, experts[task.group], done, depth, task.first, task.columns, room.right, room);
        auto left_row = [&](int64_t row) { return (const int32_t *)term->inputs.at(0, task.top + row, done); };
        Ahead ahead = term > terms ? Ahead() : done + depth < total ? block_at(&task, done + depth) : block_at(next, 0);
        multiply_block<T>(left_row, 1, task.rows, depth / PAIR, task.columns, done || term > terms, room, ahead);
      }
    }
    if (!result.order) return write(task, room, (T *)result.values + task.top * columns + task.first, columns);
    // Several experts add to one row. They take turns, in their own order.
    std::atomic<int64_t> &turn = added[task.first / width];
    while (turn.load(std::memory_order_acquire) != task.top) std::this_thread::yield();
    add_to_rows(task, room, result);
    turn.store(task.top + task.rows, std::memory_order_release);
  });
}

template <class T>
void outer(Stack left, Stack right, const int64_t *experts, const int64_t *starts, int64_t groups, float *result,
           Room *rooms, int64_t threads) {
  constexpr int64_t PAIR = 4 / sizeof(T), deepest = BLOCK_WORDS / WIDEST * PAIR;
  const int64_t width = block_width(WIDEST, right.columns, groups * ceil_div(left.columns, WIDEST), threads);
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; group++) add_tasks(tasks, group, 0, left.columns, WIDEST, right.columns, width);
  run(tasks, rooms, threads, [&](const Task &task, const Task *, Room &room) {
    Stack a = left, b = right;
    const int64_t start = starts[task.group], end = a.rows = b.rows = starts[task.group + 1];
    for (int64_t done = start; done < end; done += deepest) {
      const int64_t depth = std::min(deepest, end - done), words = ceil_div(depth, PAIR);
      pack_rows<T>(a, 0, done, depth, task.top, task.rows, room.left, room);
      pack_rows<T>(b, 0, done, depth, task.first, task.columns, room.right, room);
      auto left_row = [&](int64_t row) { return room.left + row / PANEL * words * PANEL + row % PANEL; };
      multiply_block<T>(left_row, PANEL, task.rows, words, task.columns, done > start, room);
    }
    write(task, room, result + (experts[task.group] * a.columns + task.top) * b.columns + task.first, b.columns);
  });
}

template <class T> void decode(const Stack &stack, int64_t expert, T *result, Room *rooms, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (stack.rows * stack.columns > 1 << 15)
  for (int64_t row = 0; row < stack.rows; row++)
    for (int64_t first = 0; first < stack.columns; first += DEEPEST) {
      const int64_t count = std::min(DEEPEST, stack.columns - first), padded = ceil_div(count, LANES) * LANES;
      T *to = result + row * stack.columns + first, *room = count == padded ? to : (T *)rooms[omp_get_thread_num()].rows;
      if (const T *values = read_row(stack, expert, row, first, count, padded, room); values != to)
        memcpy(to, values, count * sizeof(T));
    }
}

#ifdef __AVX512BF16__
#define IN_TYPE(call) (is_bf16 ? call(bf16) : call(float))
#else
#define IN_TYPE(call) call(float)
#endif

// Rows `starts[g]` to `starts[g + 1]` belong to `experts[g]`. Sums are in fp32.
extern "C" {
int64_t room_size() { return sizeof(Room); }

void grouped_multiply(int64_t is_bf16, const Term *terms, int64_t term_count, const int64_t *experts,
                      const int64_t *starts, int64_t groups, const Result *result, Room *rooms, int64_t threads) {
#define MULTIPLY(T) multiply<T>(terms, term_count, experts, starts, groups, *result, rooms, threads)
  IN_TYPE(MULTIPLY);
}

// `result[expert] = left[its rows].T @ right[its rows]`
void grouped_outer(int64_t is_bf16, const Stack *left, const Stack *right, const int64_t *experts,
                   const int64_t *starts, int64_t groups, float *result, Room *rooms, int64_t threads) {
#define OUTER(T) outer<T>(*left, *right, experts, starts, groups, result, rooms, threads)
  IN_TYPE(OUTER);
}

void decode_matrix(int64_t is_bf16, const Stack *stack, int64_t expert, void *result, Room *rooms, int64_t threads) {
#define DECODE(T) decode<T>(*stack, expert, (T *)result, rooms, threads)
  IN_TYPE(DECODE);
}

void gate_rows(int64_t is_bf16, const void *raised, const void *grad, void *result, int64_t rows, int64_t width, Room *,
               int64_t threads) {
#define SWIGLU(T) swiglu((const T *)raised, (const T *)grad, (T *)result, rows, width, threads)
  IN_TYPE(SWIGLU);
}
}
