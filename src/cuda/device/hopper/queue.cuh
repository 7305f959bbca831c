// A block stays on its multiprocessor and works through tiles. One thread draws them and tells
// the other roles.
#pragma once

#include "cuda/device/hopper/pipeline.cuh"
#include "cuda/device/jobs.cuh"

namespace ioattn::cuda::hopper {

struct alignas(16) Job : cuda::Job {
  int steps;  ///< The number of tiles that stream past. -1 after the last job.
};

/// A job is drawn up to this many steps ahead. To draw earlier would commit a block to work that
/// another could start sooner.
inline constexpr int kLookahead = 4;

/// Each pass extends Job in its own way.
template <class Job>
class JobQueue {
 public:
  static constexpr int kStages = 4;

  IOATTN_DEVICE void init(int reading_threads) {
    ring_.init(1, reading_threads);
    running_out_.init(1);
  }

  /// Draws tiles until none is left. Each becomes plan(place), is published, and is passed to
  /// start(job). See TileOrder for `heavy`.
  template <class Plan, class Start>
  IOATTN_DEVICE void draw_all(const Schedule& schedule, const rules::Sequences& sequences,
                              int heavy, Plan plan, Start start) {
    Cursor cursor(ring_);
    for (u32 drawn = 0;; ++drawn) {
      const int index = schedule.counter != nullptr
                            ? ptx::fetch_and_add(schedule.counter, 1)
                            : static_cast<int>(blockIdx.x + drawn * gridDim.x);
      Job& job = jobs_[cursor.wait_free()];
      const rules::Tiling::Place place = schedule.tiling.at(sequences, index, heavy);
      job.sequence = place.sequence;
      job.head = place.head;
      job.steps = -1;
      if (place.rank >= 0) plan(place, job);
      cursor.full().arrive();
      cursor.advance();
      if (place.rank < 0) return;
      start(job);
      running_out_.wait(drawn % 2);
    }
  }

  /// One loader calls this once for each job, with kLookahead steps to go.
  IOATTN_DEVICE void ask_for_next() { running_out_.arrive(); }

  /// A job stays in shared memory, rather than in scarce registers, until its readers release it.
  class Reader {
   public:
    IOATTN_DEVICE explicit Reader(JobQueue& queue) : queue_(&queue), cursor_(queue.ring_) {}

    IOATTN_DEVICE const Job& wait() const { return queue_->jobs_[cursor_.wait_full()]; }
    [[nodiscard]] IOATTN_DEVICE const Job& job() const { return queue_->jobs_[cursor_.stage()]; }
    IOATTN_DEVICE void advance() { cursor_.advance(); }
    IOATTN_DEVICE void release() { cursor_.release_thread(); }

   private:
    JobQueue* queue_;
    Cursor<kStages> cursor_;
  };

  /// For a loading thread.
  template <class Visit>
  IOATTN_DEVICE void for_each_job(Visit visit) {
    for (Reader reader(*this); reader.wait().steps >= 0; reader.release()) visit(reader.job());
  }

 private:
  Job jobs_[kStages];
  Ring<kStages> ring_;
  ptx::Barrier running_out_;
};

}  // namespace ioattn::cuda::hopper
