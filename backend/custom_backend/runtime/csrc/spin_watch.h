// Tells whether the program keeps PyTorch's threads spinning. See Note [Kernels on the host's threads].
#pragma once

#include <pthread.h>
#include <time.h>

#include <algorithm>
#include <cstdint>
#include <optional>

namespace custom {

// Our own launches make those threads spin too, so nothing can be learned while we use them. They are therefore kept for
// a while, then left alone until they should have gone to sleep, and watched from then on. Each time that they are soon
// seen running again, they are kept twice as long. Kernels are slow while we wait for that, so even the first hold is many times
// the longest spin.
class SpinWatch {
 public:
  // On one of those threads.
  void note_worker() {
    clockid_t clock;
    if (!pthread_getcpuclockid(pthread_self(), &clock)) worker_clock_ = clock;
  }

  // `kept_until` is a time on the monotonic clock, in nanoseconds.
  bool may_be_spinning(int64_t& kept_until) {
    const int64_t now = *read(CLOCK_MONOTONIC);
    if (now < kept_until) return true;
    if (was_kept_) was_kept_ = false, released_at_ = now, next_look_ = now + kLongestSpin;
    if (now < next_look_) return false;
    next_look_ = now + kLookInterval;
    if (!is_worker_running()) return false;
    hold_ = now - released_at_ < 2 * kLongestSpin + hold_ ? std::min(2 * hold_, kMaxHold) : kMinHold;
    kept_until = now + hold_;
    return was_kept_ = true;
  }

 private:
  static constexpr int64_t kMillisecond = 1'000'000;
  static constexpr int64_t kLongestSpin = 25 * kMillisecond, kLookInterval = kMillisecond / 4;
  static constexpr int64_t kMinHold = 320 * kMillisecond, kMaxHold = 2560 * kMillisecond;

  static std::optional<int64_t> read(clockid_t clock) {
    timespec time;
    if (clock_gettime(clock, &time)) return std::nullopt;
    return time.tv_sec * 1000 * kMillisecond + time.tv_nsec;
  }

  // An unknown one counts as running, since using the threads finds one.
  bool is_worker_running() const {
    const auto before = worker_clock_ ? read(*worker_clock_) : std::nullopt;
    return !before || before != read(*worker_clock_);
  }

  std::optional<clockid_t> worker_clock_;
  int64_t hold_ = kMinHold, released_at_ = 0, next_look_ = 0;
  bool was_kept_ = false;
};

}  // namespace custom
