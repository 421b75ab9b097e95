// Grouped GEMM: all experts in one call. Weights are dequantized a cache-sized block at a time, and every thread takes
// blocks of any expert. One thread sums each result, in a fixed order, so the number of threads never changes it.
#include <utility>

#include "adamw.h"
#include "adapters.h"
#include "amx.h"
#include "dots.h"
#include "registers.h"
#include "swiglu.h"

// The most rows of an expert that are multiplied as dot products. For more, packing its weights pays.
template <class T> constexpr int64_t FEW_ROWS = ON_AMX<T> ? 6 : 48;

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
  int64_t rows;   // of `values`, with `order`
  float *parked;  // as large as the product, for the rows that cannot be added yet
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

// Adds one row's `sums` to the result's row for it, from column `first`.
inline void add_to_row(const Result &result, int64_t row, int64_t soon, const float *sums, int64_t first,
                       int64_t columns) {
  const float scale = result.scales ? result.scales[row] : 1;
  float *to = (float *)result.values + result.order[row] * result.columns + first;
  const float *ahead = (float *)result.values + result.order[soon] * result.columns + first;
  int64_t column = 0;
  for (; column + LANES <= columns; column += LANES) {
    __builtin_prefetch(ahead + column, 1);
    store(to + column, load<Floats>(to + column) + load<Floats>(sums + column) * scale);
  }
  for (; column < columns; column++) to[column] = __builtin_fmaf(sums[column], scale, to[column]);
}

// Adds the rows that were parked, in their order. Each thread takes some of the result's rows.
inline void add_parked(const Result &result, int64_t rows, const std::vector<std::atomic<int64_t>> &added,
                       int64_t width, Scratch *scratches, int64_t threads) {
  int64_t top = rows;
  for (auto &count : added) top = std::min<int64_t>(top, count);
  if (top == rows) return;
  run_evenly(result.rows, 1, scratches, threads, [&](int64_t low, int64_t high) {
    for (int64_t row = top; row < rows; row++)
      if (uint64_t(result.order[row] - low) < uint64_t(high - low))
        for (int64_t first = 0, block = 0; first < result.columns; first += width, block++)
          if (row >= added[block].load(std::memory_order_relaxed))
            add_to_row(result, row, row, result.parked + row * result.columns + first, first,
                       std::min(width, result.columns - first));
  });
}

template <class T>
void gemm(const Term *terms, int64_t term_count, const int64_t *experts, const int64_t *starts, int64_t groups,
          const Result &result, Scratch *scratches, int64_t threads) {
  constexpr int PAIR = 4 / sizeof(T);
  const int64_t widest = terms[0].sums_rows || ON_AMX<T> ? WIDEST : BLOCK_WORDS / DEEPEST;
  const int64_t deepest = BLOCK_WORDS / widest * PAIR;
  // How a product is summed depends on its expert's rows, and not on how those were grouped or cut.
  const int64_t columns = result.columns;
  auto is_few = [&](int64_t group) { return starts[group + 1] - starts[group] <= FEW_ROWS<T>; };
  auto takes_strips = [&](const Term &term, int64_t group) { return !ON_AMX<T> && term.sums_rows && is_few(group); };
  auto takes_dots = [&](const Term &term, int64_t group) {
    return !term.sums_rows && suits_dots<T>(term.inputs.columns) && (is_few(group) || (columns <= LANES && !ON_AMX<T>));
  };
  bool all_take_strips = true;
  for (int64_t group = 0; group < groups; group++)
    for (int64_t term = 0; term < term_count; term++) all_take_strips &= takes_strips(terms[term], group);
  const int64_t width = block_width(all_take_strips ? WIDEST_STRIP : widest, columns, groups, threads);
  int64_t tallest = columns <= LANES ? TALLEST / 4 : TALLEST, row_words = 0;
  for (int64_t term = 0; term < term_count; term++) row_words += words_of<T>(terms[term].inputs.columns);
  // A busy expert is split between threads, at the price of packing its weights again.
  tallest =
      std::min(tallest, std::max(LOWEST, starts[groups] * ceil_div(columns, width) / (TASKS_PER_THREAD * threads)));
  if (ON_AMX<T>) tallest = std::min(tallest, LEFT_WORDS / row_words / 16 * 16);  // a task's rows are gathered whole
  for (int64_t thread = 0; thread < threads; thread++) scratches[thread].left_top = -1;
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; group++)
    add_tasks(tasks, group, starts[group], starts[group + 1], tallest, columns, width);
  balance(tasks, threads, [](const Task &task) { return task.rows; });
  std::vector<std::atomic<int64_t>> added(ceil_div(columns, width));  // rows, in each block of columns

  auto block_at = [&](const Task *task, int64_t done) {
    if (!task || takes_dots(terms[0], task->group) || takes_strips(terms[0], task->group)) return Prefetch();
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
      if (const bool dots = takes_dots(*term, task.group); dots || takes_strips(*term, task.group)) {
        auto multiply = dots ? multiply_dots<T> : multiply_strips<T>;
        multiply(term->inputs, term->stack, experts[task.group], task, term > terms, scratch);
        continue;
      }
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
    // Several experts add to one row, in their own order. A task that is done out of turn parks its rows.
    std::atomic<int64_t> &turn = added[task.first / width];
    if (turn.load(std::memory_order_acquire) != task.top)
      return write<T>(task, scratch, result.parked + task.top * columns + task.first, columns);
    for (int64_t row = 0, stride = round_up(task.columns, PANEL<T>); row < task.rows; row++)
      add_to_row(result, task.top + row, task.top + std::min(row + AHEAD, task.rows - 1), scratch.sums + row * stride,
                 task.first, task.columns);
    turn.store(task.top + task.rows, std::memory_order_release);
  });
  if (result.order) add_parked(result, starts[groups], added, width, scratches, threads);
}

template <class T, class To>
void wgrad(Stack left, Stack right, const int64_t *experts, const int64_t *starts, int64_t groups, To *result,
           const int64_t *strides, Scratch *scratches, int64_t threads) {
  constexpr int64_t PAIR = 4 / sizeof(T), deepest = BLOCK_WORDS / WIDEST * PAIR;
  const int64_t width = block_width(WIDEST, right.columns, groups * ceil_div(left.columns, WIDEST), threads);
  const int64_t height = block_width(WIDEST, left.columns, groups * ceil_div(right.columns, width), threads);
  std::vector<Task> tasks;
  for (int64_t group = 0; group < groups; group++)
    add_tasks(tasks, group, 0, left.columns, height, right.columns, width);
  balance(tasks, threads, [&](const Task &task) { return starts[task.group + 1] - starts[task.group]; });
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
    write<T>(task, scratch, result + experts[task.group] * strides[0] + task.top * strides[1] + task.first, strides[1]);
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
                   const int64_t *starts, int64_t groups, void *result, int64_t to_bf16, const int64_t *strides,
                   Scratch *scratches, int64_t threads) {
#define WGRAD_TO(T, To) wgrad<T>(*left, *right, experts, starts, groups, (To *)result, strides, scratches, threads)
#define WGRAD(T) (to_bf16 ? WGRAD_TO(T, bf16) : WGRAD_TO(T, float))
  IN_TYPE(WGRAD);
}

void dequantize(int64_t is_bf16, const Stack *stack, int64_t expert, void *result, Scratch *scratches,
                int64_t threads) {
#define DEQUANTIZE(T) dequantize_matrix<T>(*stack, expert, (T *)result, scratches, threads)
  IN_TYPE(DEQUANTIZE);
}

void swiglu(int64_t is_bf16, const void *gate_up, void *result, int64_t rows, int64_t width, Scratch *scratches,
            int64_t threads) {
#define SWIGLU(T) swiglu_rows((const T *)gate_up, (T *)result, rows, width, scratches, threads)
  IN_TYPE(SWIGLU);
}

void swiglu_backward(int64_t is_bf16, const void *gate_up, const float *scales, const void *grad, void *grad_gate_up,
                     float *grad_scales, int64_t rows, int64_t width, Scratch *scratches, int64_t threads) {
#define BACKWARD(T) \
  swiglu_rows_backward((const T *)gate_up, scales, (const T *)grad, (T *)grad_gate_up, grad_scales, rows, width, \
                       scratches, threads)
  IN_TYPE(BACKWARD);
}

void transposed(int64_t, const float *from, float *to, int64_t rows, int64_t columns, float scale, Scratch *scratches,
                int64_t threads) {
  transpose_scaled(from, to, rows, columns, scale, scratches, threads);
}

void low_rank(int64_t is_bf16, const Stack *inputs, const Factor *factors, int64_t rank, float scale,
              const int64_t *experts, const float *scales, const int64_t *order, float *sums, Scratch *scratches,
              int64_t threads) {
  std::vector<float> each(inputs->rows, scale);
  for (int64_t row = 0; scales && row < inputs->rows; row++) each[row] *= scales[row];
#define LOW_RANK(T) \
  add_low_rank<T>(*inputs, factors[0], factors[1], rank, experts, each.data(), order, sums, scratches, threads)
  IN_TYPE(LOW_RANK);
}

// See `trace`. `stop_trace` copies at most `most` entries, and returns how many there were.
void start_trace() { trace = new std::vector<int64_t>; }

int64_t stop_trace(int64_t *entries, int64_t most) {
  const int64_t count = trace->size();
  std::copy_n(trace->begin(), std::min(count, most), entries);
  delete std::exchange(trace, nullptr);
  return count;
}

void adamw_step(int64_t, bf16 *weights, const bf16 *grads, int8_t *ratios, uint8_t *roots, bf16 *scales,
                int64_t experts, int64_t size, int64_t seed, const Adam *adam, Scratch *, int64_t threads) {
  adamw(weights, grads, ratios, roots, scales, experts, size, seed, *adam, threads);
}

void add_stochastically(int64_t, bf16 *sums, const bf16 *terms, int64_t experts, int64_t size, int64_t seed, Scratch *,
                        int64_t threads) {
  add_bf16(sums, terms, experts, size, seed, threads);
}
}
