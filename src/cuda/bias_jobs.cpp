#include "cuda/bias_jobs.h"

namespace ioattn::cuda {
namespace {

/// Into how many runs the sequences that share a bias are split, so that a small bias still fills
/// the GPU. Each run has sums of its own, which for a whole plane pay only after many steps.
int runs_of_sequences(int sequences, const BiasJobs& jobs, const Gpu& gpu) {
  constexpr int kShortestRun = 16;
  constexpr int kWaves = 4;
  const bool linear = jobs.sums_rows || jobs.sums_columns;
  const i64 wanted = (linear ? kWaves : 1) * i64{gpu.multiprocessors} / jobs.count.count();
  return static_cast<int>(
      greater<i64>(lesser<i64>(wanted, sequences / (linear ? 1 : kShortestRun)), 1));
}

}  // namespace

BiasJobs take_bias_jobs(const Problem& problem, const rules::Broadcast& dbias, int tile_size,
                        const Gpu& gpu, Arena& arena) {
  BiasJobs jobs = {.sums = dbias,
                   .sequences_each = 1,
                   .sums_rows = dbias.rows == 1 && problem.queries > 1,
                   .sums_columns = dbias.columns == 1 && problem.keys > 1};
  // Sums along queries or keys are small, and their jobs long, so each head gets its own.
  const bool linear = jobs.sums_rows || jobs.sums_columns;
  jobs.count = {.batch = dbias.batches,
                .row = ceil_div(dbias.rows, tile_size),
                .head = linear ? problem.heads : dbias.heads,
                .column = ceil_div(dbias.columns, tile_size)};
  if (dbias.batches == 1) {
    jobs.count.batch = runs_of_sequences(problem.sequences.count, jobs, gpu);
    jobs.sequences_each = ceil_div(problem.sequences.count, jobs.count.batch);
  }
  if (linear || jobs.count.batch > dbias.batches) {
    const int warps = ceil_div(lesser(tile_size, problem.queries), kWarpRows);
    const int rows = jobs.sums_rows ? warps : dbias.rows;
    jobs.sums = take_floats({jobs.count.batch, rows, jobs.count.head, dbias.columns}, arena);
  }
  return jobs;
}

}  // namespace ioattn::cuda
