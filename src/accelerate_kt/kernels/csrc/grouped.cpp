// Grouped GEMM: all experts in one call. Weights are dequantized a cache-sized block at a time, and every thread takes
// blocks of any expert. One thread sums each result, in a fixed order, so the number of threads never changes it.
#include <omp.h>

#include <atomic>
#include <thread>
#include <utility>
#include <vector>

#include "adamw.h"
#include "amx.h"
#include "registers.h"
#include "swiglu.h"

// `inputs @ stack[expert].T`, or `inputs @ stack[expert]` if the stack's rows are summed over.
struct Term {
  Stack inputs, stack;
  int64_t sums_rows;
};

// The output, in the inputs' type.
// With `order` it is in fp32, and row `i`, times any `scales[i]`, is added to its row `order[i]`.
struct Result {
  void *values;
  int64_t columns;
  const int64_t *order;
  const float *scales;
};

// A block of the result, which one thread computes: `rows` from `top`, and `columns` from `first`.
struct Task {
  int64_t group, top, rows, first, columns;
};

template <class T, class To> void write(const Task &task, const Scratch &scratch, To *corner, int64_t stride) {
  for (int64_t row = 0; row < task.rows; row++) {
    const float *sums = scratch.sums + row * round_up(task.columns, PANEL<T>);
    To *to = corner + row * stride, rest[LANES];
    int64_t column = 0;
    for (; column + LANES <= task.columns; column += LANES) put(to + column, load<Floats>(sums + column));
    if (column == task.columns) continue;
    put(rest, load<Floats>(sums + column));
    std::copy_n(rest, task.columns - column, to + column);
  }
}

template <class T> void add_to_rows(const Task &task, const Scratch &scratch, const Result &result) {
  auto place = [&](int64_t row) {
    return (float *)result.values + result.order[task.top + row] * result.columns + task.first;
  };
  for (int64_t row = 0; row < task.rows; row++) {
    const float *sums = scratch.sums + row * round_up(task.columns, PANEL<T>);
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

// Shares the tasks among the threads. `work` gets a task, and the one that the same thread will do after it, if any.
template <class Work> void run(const std::vector<Task> &tasks, Scratch *scratches, int64_t threads, Work work) {
  std::atomic<size_t> taken{0};
#pragma omp parallel num_threads(threads) if (tasks.size() > 1)
  for (size_t index = taken++, next; index < tasks.size(); index = next) {
    const bool looks_ahead = index + 2 * threads < tasks.size();  // not near the end, where others would sit idle
    if (looks_ahead) next = taken++;
    work(tasks[index], looks_ahead && next < tasks.size() ? &tasks[next] : nullptr, scratches[omp_get_thread_num()]);
    if (!looks_ahead) next = taken++;
  }
}

// The columns of a task: fewer, when there are too few tasks to keep every thread busy.
inline int64_t block_width(int64_t widest, int64_t columns, int64_t blocks_of_rows, int64_t threads) {
  while (widest > 64 && blocks_of_rows * ceil_div(columns, widest) < 4 * threads) widest /= 2;
  return widest;
}

// Cuts one expert's rows into tasks of at most `tallest` rows, of even heights.
inline void add_tasks(std::vector<Task> &tasks, int64_t group, int64_t top, int64_t end, int64_t tallest,
                      int64_t columns, int64_t width) {
  const int64_t height = ceil_div(end - top, std::max<int64_t>(ceil_div(end - top, tallest), 1));
  for (; top < end; top += height)
    for (int64_t first = 0; first < columns; first += width)
      tasks.push_back({group, top, std::min(height, end - top), first, std::min(width, columns - first)});
}

template <class T>
void gemm(const Term *terms, int64_t term_count, const int64_t *experts, const int64_t *starts, int64_t groups,
          const Result &result, Scratch *scratches, int64_t threads) {
  constexpr int PAIR = 4 / sizeof(T);
  const int64_t widest = terms[0].sums_rows || ON_AMX<T> ? WIDEST : BLOCK_WORDS / DEEPEST;
  const int64_t deepest = BLOCK_WORDS / widest * PAIR;
  const int64_t columns = result.columns, width = block_width(widest, columns, groups, threads);
  int64_t tallest = columns <= LANES ? TALLEST / 4 : TALLEST, row_words = 0;
  for (int64_t term = 0; term < term_count; term++) row_words += words_of<T>(terms[term].inputs.columns);
  if (ON_AMX<T>) tallest = std::min(tallest, LEFT_WORDS / row_words / 16 * 16);  // a task's rows are gathered whole
  for (int64_t thread = 0; thread < threads; thread++) scratches[thread].left_top = -1;
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; group++)
    add_tasks(tasks, group, starts[group], starts[group + 1], tallest, columns, width);
  std::vector<std::atomic<int64_t>> added(ceil_div(columns, width));  // rows, in each block of columns

  auto block_at = [&](const Task *task, int64_t done) {
    if (!task) return Prefetch();
    const Stack &stack = terms[0].stack;
    const int64_t expert = experts[task->group];
    if (terms[0].sums_rows)
      return Prefetch(stack, expert, done, std::min(deepest, stack.rows - done), task->first, task->columns);
    return Prefetch(stack, expert, task->first, task->columns, done, std::min(deepest, stack.columns - done));
  };
  run(tasks, scratches, threads, [&](const Task &task, const Task *next, Scratch &scratch) {
    int32_t *tiles = scratch.left;
    const bool has_rows = std::exchange(scratch.left_top, task.top) == task.top;
    for (const Term *term = terms; term < terms + term_count; term++) {
      const int64_t total = term->inputs.columns;
      if constexpr (ON_AMX<T>)
        if (!has_rows) gather_tiles(term->inputs, task.top, task.rows, deepest, tiles);
      for (int64_t done = 0; done < total; done += deepest) {
        const int64_t depth = std::min(deepest, total - done), words = words_of<T>(depth);
        auto pack = term->sums_rows ? pack_rows<T> : pack_columns<T>;
        pack(term->stack, experts[task.group], done, depth, task.first, task.columns, scratch.right, scratch);
        auto left_row = [&](int64_t row) { return (const int32_t *)term->inputs.at(0, task.top + row, done); };
        Prefetch ahead =
            term > terms ? Prefetch() : done + depth < total ? block_at(&task, done + depth) : block_at(next, 0);
        if constexpr (ON_AMX<T>) {
          multiply_tiles(tiles, task.rows, words, task.columns, done || term > terms, scratch, ahead);
          tiles += round_up(task.rows, 16) * words;
        } else {
          multiply_block<T>(left_row, 1, task.rows, words, task.columns, done || term > terms, scratch, ahead);
        }
      }
    }
    if (!result.order) return write<T>(task, scratch, (T *)result.values + task.top * columns + task.first, columns);
    // Several experts add to one row. They take turns, in their own order.
    std::atomic<int64_t> &turn = added[task.first / width];
    while (turn.load(std::memory_order_acquire) != task.top) std::this_thread::yield();
    add_to_rows<T>(task, scratch, result);
    turn.store(task.top + task.rows, std::memory_order_release);
  });
}

template <class T, class To>
void wgrad(Stack left, Stack right, const int64_t *experts, const int64_t *starts, int64_t groups, To *result,
           Scratch *scratches, int64_t threads) {
  constexpr int64_t PAIR = 4 / sizeof(T), deepest = BLOCK_WORDS / WIDEST * PAIR;
  const int64_t width = block_width(WIDEST, right.columns, groups * ceil_div(left.columns, WIDEST), threads);
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; group++)
    add_tasks(tasks, group, 0, left.columns, WIDEST, right.columns, width);
  run(tasks, scratches, threads, [&](const Task &task, const Task *, Scratch &scratch) {
    Stack a = left, b = right;
    const int64_t start = starts[task.group], end = a.rows = b.rows = starts[task.group + 1];
    for (int64_t done = start; done < end; done += deepest) {
      const int64_t depth = std::min(deepest, end - done), words = words_of<T>(depth);
      pack_rows<T>(a, 0, done, depth, task.top, task.rows, ON_AMX<T> ? scratch.right : scratch.left, scratch);
      if constexpr (ON_AMX<T>) transpose_to_tiles(scratch.right, words, task.rows, scratch.left);
      pack_rows<T>(b, 0, done, depth, task.first, task.columns, scratch.right, scratch);
      auto left_row = [&](int64_t row) { return scratch.left + row / PANEL<T> * words * PANEL<T> + row % PANEL<T>; };
      if constexpr (ON_AMX<T>) multiply_tiles(scratch.left, task.rows, words, task.columns, done > start, scratch);
      else multiply_block<T>(left_row, PANEL<T>, task.rows, words, task.columns, done > start, scratch);
    }
    write<T>(task, scratch, result + (experts[task.group] * a.columns + task.top) * b.columns + task.first, b.columns);
  });
}

template <class T>
void dequantize_matrix(const Stack &stack, int64_t expert, T *result, Scratch *scratches, int64_t threads) {
#pragma omp parallel for num_threads(threads) if (stack.rows * stack.columns > 1 << 15)
  for (int64_t row = 0; row < stack.rows; row++)
    for (int64_t first = 0; first < stack.columns; first += DEEPEST) {
      const int64_t count = std::min(DEEPEST, stack.columns - first), padded = round_up(count, LANES);
      T *to = result + row * stack.columns + first;
      T *buffer = count == padded ? to : (T *)scratches[omp_get_thread_num()].rows;
      if (const T *values = read_row(stack, expert, row, first, count, padded, buffer); values != to)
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
int64_t scratch_size() { return sizeof(Scratch); }

void grouped_gemm(int64_t is_bf16, const Term *terms, int64_t term_count, const int64_t *experts, const int64_t *starts,
                  int64_t groups, const Result *result, Scratch *scratches, int64_t threads) {
#define GEMM(T) gemm<T>(terms, term_count, experts, starts, groups, *result, scratches, threads)
  IN_TYPE(GEMM);
}

// `result[expert] = left[its rows].T @ right[its rows]`
void grouped_wgrad(int64_t is_bf16, const Stack *left, const Stack *right, const int64_t *experts,
                   const int64_t *starts, int64_t groups, void *result, int64_t to_bf16, Scratch *scratches,
                   int64_t threads) {
#define WGRAD_TO(T, To) wgrad<T>(*left, *right, experts, starts, groups, (To *)result, scratches, threads)
#define WGRAD(T) (to_bf16 ? WGRAD_TO(T, bf16) : WGRAD_TO(T, float))
  IN_TYPE(WGRAD);
}

void dequantize(int64_t is_bf16, const Stack *stack, int64_t expert, void *result, Scratch *scratches,
                int64_t threads) {
#define DEQUANTIZE(T) dequantize_matrix<T>(*stack, expert, (T *)result, scratches, threads)
  IN_TYPE(DEQUANTIZE);
}

void swiglu(int64_t is_bf16, const void *gate_up, void *result, int64_t rows, int64_t width, Scratch *,
            int64_t threads) {
#define SWIGLU(T) swiglu_rows((const T *)gate_up, (T *)result, rows, width, threads)
  IN_TYPE(SWIGLU);
}

void swiglu_backward(int64_t is_bf16, const void *gate_up, const float *scales, const void *grad, void *grad_gate_up,
                     float *grad_scales, int64_t rows, int64_t width, Scratch *, int64_t threads) {
#define BACKWARD(T) \
  swiglu_rows_backward((const T *)gate_up, scales, (const T *)grad, (T *)grad_gate_up, grad_scales, rows, width, \
                       threads)
  IN_TYPE(BACKWARD);
}

void adamw_step(int64_t, bf16 *weights, const bf16 *grads, int8_t *ratios, uint8_t *roots, bf16 *scales, int64_t experts,
                int64_t size, int64_t seed, const Adam *adam, Scratch *, int64_t threads) {
  adamw(weights, grads, ratios, roots, scales, experts, size, seed, *adam, threads);
}

void add_stochastically(int64_t, bf16 *sums, const bf16 *terms, int64_t experts, int64_t size, int64_t seed, Scratch *,
                        int64_t threads) {
  add_bf16(sums, terms, experts, size, seed, threads);
}
}
