#include "cpu/interruption.h"

#include <ctime>
#include <utility>

namespace ioattn::cpu {
namespace {

thread_local Interruption* of_thread = nullptr;

}  // namespace

Interruption::Scope::Scope(Interruption* interruption)
    : outer_(std::exchange(of_thread, interruption)) {}

Interruption::Scope::~Scope() { of_thread = outer_; }

Interruption* Interruption::current() { return of_thread; }

std::chrono::nanoseconds Interruption::coarse_time() {
  timespec now = {};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

bool Interruption::check() {
  if (stopped_) return true;
  if (std::this_thread::get_id() != caller_ || coarse_time() < due_) return false;
  try {
    const Scope unwatched(nullptr);  // A poll may make calls of its own.
    poll_();
  } catch (...) {
    error_ = std::current_exception();
    stopped_ = true;
  }
  due_ = coarse_time() + kPeriod;
  return stopped_;
}

void Interruption::arrive(int team_size) {
  if (std::this_thread::get_id() != caller_) {
    if (++arrivals_ < team_size - 1 || !sleeps_) return;
    const std::scoped_lock lock(mutex_);
    return arrived_.notify_one();
  }
  const auto all_have_arrived = [&] { return arrivals_ == team_size - 1; };
  // To be woken takes longer than most waits do.
  const Clock::time_point patience = Clock::now() + std::chrono::microseconds(200);
  while (!all_have_arrived()) {
    if (Clock::now() < patience) continue;
    check();
    std::unique_lock lock(mutex_);
    sleeps_ = true;
    arrived_.wait_for(lock, kPeriod, all_have_arrived);
  }
  arrivals_ = 0;
}

void Interruption::rethrow() const {
  if (error_) std::rethrow_exception(error_);
}

bool interrupted() { return of_thread != nullptr && of_thread->check(); }

}  // namespace ioattn::cpu
