// Shares tasks, and the workspace, among OpenMP's threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstddef>

#include "cpu/interruption.h"
#include "cpu/task.h"
#include "problem/arena.h"

namespace ioattn::cpu {

/// With this many tasks for each thread, uneven ones even out.
inline constexpr int kTasksPerThread = 4;

/// Equal parts of the workspace, each for one thread or one head.
class Slots {
 public:
  Slots(Arena& arena, i64 count, std::size_t bytes)
      : count_(count), bytes_(bytes), data_(arena.take<std::byte>(count * bytes)) {}

  [[nodiscard]] i64 count() const { return count_; }
  std::byte* operator[](i64 slot) const { return data_ + slot * bytes_; }

  friend void relocate(Slots& x, const Relocator& to) { to.update(x.data_); }

 private:
  i64 count_;
  std::size_t bytes_;
  std::byte* data_;
};

/// A thread that draws task numbers from a shared counter. All workers go through the same runs of
/// tasks, and each does those whose numbers it drew, so the tasks need never be listed.
class Worker {
 public:
  Worker(int number, std::atomic<i64>& counter)
      : number_(number), counter_(counter), drawn_(counter++) {}

  [[nodiscard]] int number() const { return number_; }

  /// One of the workers calls body(i), for each i below `count`. None waits for another.
  template <class Body>
  void share(i64 count, const Body& body) {
    for (; drawn_ < passed_ + count && !interrupted(); drawn_ = counter_++) body(drawn_ - passed_);
    passed_ += count;
  }

 private:
  int number_;
  std::atomic<i64>& counter_;
  i64 drawn_;
  i64 passed_ = 0;
};

/// Waking a thread costs microseconds, so a pass has no more than its work repays.
inline int threads_for(const Problem& problem, int threads) {
  constexpr double kLeastMultiplyAdds = 0x1p19;
  // However few its queries and keys, a head takes about as long as a vector on a tile.
  const double scores = static_cast<double>(problem.sequences.size()) * problem.heads *
                        max(problem.queries, 16) * max(problem.keys, kKeyTile);
  const double repaid = scores * (problem.dim + problem.v_dim) / kLeastMultiplyAdds;
  return static_cast<int>(clamp<double>(repaid, 1, threads));
}

/// Returns the number of threads to use, which is no more than there can be tasks.
inline i64 workers(const Problem& problem, int heads, i64 tasks_per_head, int threads) {
  const i64 all_heads = min<i64>(threads, i64{problem.sequences.size()} * heads);
  return min<i64>(threads, all_heads * min<i64>(threads, tasks_per_head));
}

/// Calls work(worker) on at most `workers` threads, and throws if the run is interrupted.
template <class Work>
void with_workers(i64 workers, const Work& work) {
  std::atomic<i64> counter = 0;
  Interruption* interruption = Interruption::current();
  if (workers == 0) return;
  if (workers == 1) {
    Worker worker(0, counter);
    work(worker);
    if (interruption != nullptr) interruption->rethrow();
    return;
  }
  // Spare threads join and idle: libgomp would end them for a smaller team, and start them again.
#pragma omp parallel
  if (omp_get_thread_num() < workers) {
    const Interruption::Scope scope(interruption);
    Worker worker(omp_get_thread_num(), counter);
    work(worker);
    if (interruption != nullptr)
      interruption->arrive(static_cast<int>(min<i64>(workers, omp_get_num_threads())));
  }
  if (interruption != nullptr) interruption->rethrow();
}

/// The size, in whole tiles, of equal chunks of a length. They are as long as `most_tiles` allows
/// while `copies` such lengths keep all threads busy.
inline int chunk_size(int length, int tile, int most_tiles, i64 copies, int threads) {
  const i64 tiles = max(ceil_div(length, tile), 1);
  const i64 wanted = ceil_div<i64>(i64{kTasksPerThread} * threads, max<i64>(copies, 1));
  const i64 chunks = max(ceil_div<i64>(tiles, most_tiles), threads == 1 ? i64{1} : wanted);
  return tile * static_cast<int>(ceil_div(tiles, chunks));
}

/// A length cut into chunks.
struct Chunks {
  int length;
  int size;

  [[nodiscard]] i64 count() const { return ceil_div(length, size); }
  [[nodiscard]] Span from_last(i64 i) const { return from_first(count() - 1 - i); }
  [[nodiscard]] Span from_first(i64 i) const {
    return chunk_of({.begin = 0, .end = length}, static_cast<int>(i), size);
  }
};

}  // namespace ioattn::cpu
