// Cutting a call into tasks, and sharing them among the threads. No task waits for another.
#pragma once
#include <omp.h>

#include <atomic>
#include <chrono>
#include <vector>

#include "panels.h"

// A block of the result, which one thread computes: `rows` from `top`, and `columns` from `first`.
struct Task {
  int64_t group, top, rows, first, columns;
};

constexpr int64_t TASKS_PER_THREAD = 8, NARROWEST = 64, LOWEST = 24;

// While `trace` is set, tasks are cut for the given threads but run on this one. Each adds its nanoseconds to the
// trace, and each call ends with -1. From that, a benchmark replays how many threads would share the work.
static std::vector<int64_t> *trace = nullptr;

// `work` gets a task, the one that the same thread will do after it if that is known, and the thread's scratch.
template <class Work> void run(const std::vector<Task> &tasks, Scratch *scratches, int64_t threads, Work work) {
  if (trace) {
    for (const Task &task : tasks) {
      const auto start = std::chrono::steady_clock::now();
      work(task, &task == &tasks.back() ? nullptr : &task + 1, *scratches);
      trace->push_back(std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count());
    }
    return trace->push_back(-1);
  }
  std::atomic<size_t> taken{0};
#pragma omp parallel num_threads(threads) if (tasks.size() > 1)
  for (size_t index = taken++, next; index < tasks.size(); index = next) {
    const bool looks_ahead = index + 4 * threads < tasks.size();  // not near the end, where others would sit idle
    if (looks_ahead) next = taken++;
    work(tasks[index], looks_ahead && next < tasks.size() ? &tasks[next] : nullptr, scratches[omp_get_thread_num()]);
    if (!looks_ahead) next = taken++;
  }
}

// Calls `work(top, end)` on even parts of `count` rows, of which each takes as long. A part has at least `least`.
template <class Work> void run_evenly(int64_t count, int64_t least, Scratch *scratches, int64_t threads, Work work) {
  const int64_t parts = std::clamp<int64_t>(count / std::max<int64_t>(least, 1), 1, threads);
  std::vector<Task> tasks;
  for (int64_t part = 0; part < parts; part++)
    tasks.push_back({0, count * part / parts, count * (part + 1) / parts - count * part / parts, 0, 0});
  run(tasks, scratches, threads,
      [&](const Task &task, const Task *, Scratch &) { work(task.top, task.top + task.rows); });
}

// The columns of a task: fewer, when there are too few tasks to keep every thread busy.
inline int64_t block_width(int64_t widest, int64_t columns, int64_t blocks_of_rows, int64_t threads) {
  while (widest > NARROWEST && blocks_of_rows * ceil_div(columns, widest) < TASKS_PER_THREAD * threads) widest /= 2;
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

// With many threads, puts the longest tasks first, so that all finish together. A few do better in the order of memory.
template <class Cost> void balance(std::vector<Task> &tasks, int64_t threads, Cost cost) {
  if (threads > 8)
    std::stable_sort(tasks.begin(), tasks.end(), [&](const Task &a, const Task &b) { return cost(a) > cost(b); });
}
