// Lets the caller stop a long run, as Plan::run describes.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace ioattn::cpu {

/// Only the thread that made it calls `poll`. What that throws is kept, since nothing may be thrown
/// out of a parallel region.
class Interruption {
 public:
  /// Makes an interruption, or null, that of this thread for a while.
  class Scope {
   public:
    explicit Scope(Interruption* interruption);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Interruption* outer_;
  };

  explicit Interruption(const std::function<void()>& poll) : poll_(poll) {}

  static Interruption* current();

  /// Polls if that is due, and tells whether the run is to stop.
  bool check();

  /// Each thread of a team calls this when it has no work left. The caller's returns only after all
  /// the others have, and polls meanwhile.
  void arrive(int team_size);

  void rethrow() const;

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{100};

  /// It moves every few milliseconds, and is several times as quick to read as Clock.
  static std::chrono::nanoseconds coarse_time();

  const std::function<void()>& poll_;
  std::thread::id caller_ = std::this_thread::get_id();
  std::chrono::nanoseconds due_ = coarse_time() + kPeriod;
  std::exception_ptr error_;
  std::atomic<bool> stopped_ = false;
  std::atomic<int> arrivals_ = 0;
  std::atomic<bool> sleeps_ = false;  ///< Whether the caller may have to be woken.
  std::mutex mutex_;
  std::condition_variable arrived_;
};

/// Tells whether this thread's run is to stop. Work asks every few milliseconds at most.
bool interrupted();

}  // namespace ioattn::cpu
