#include "executor/pool.h"

#include <pthread.h>

#include <chrono>
#include <utility>

#include "require.h"

namespace outrider {
namespace {

// Long enough to bridge the Python between two passes: waking a thread costs more than an
// operation.
constexpr auto kSpinTime = std::chrono::milliseconds(2);

// Spins until `ready`, and returns false if kSpinTime passes first.
template <class Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 256; ++i) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();  // the thread that we wait for may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

int checked(int threads) {
  require(threads >= 1 && threads <= 1024, "a pool has from 1 to 1024 threads");
  return threads;
}

std::atomic<unsigned> forks{0};  // between the first process and this one
[[maybe_unused]] const int counting_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

Pool::Pool(int threads) : shares_(checked(threads)), forks_seen_(forks) {
  try {
    start();
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::start() {
  for (int thread = 1; thread < size(); ++thread) {
    workers_.emplace_back([this, thread] { serve(thread); });
  }
}

// A forked child has none of our threads. Their handles can be neither joined nor destroyed there,
// so they are leaked.
bool Pool::forget_threads_after_fork() {
  if (forks_seen_ == forks) return false;
  forks_seen_ = forks;
  new std::vector<std::thread>(std::exchange(workers_, {}));
  helpers_ = 0;
  return true;
}

void Pool::stop() {
  const bool forked = forks_seen_ != forks;  // then a thread that is gone may hold the lock
  const auto lock = forked ? std::unique_lock<std::mutex>() : std::unique_lock(running_);
  forget_threads_after_fork();
  stopping_ = true;
  round_ += 2;
  round_.notify_all();
  for (std::thread& worker : std::exchange(workers_, {})) worker.join();
}

void Pool::run(int tasks, const Work& work) {
  if (tasks == 1) return work(0, 0);
  std::lock_guard lock(running_);
  if (forget_threads_after_fork() && !stopping_) start();
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(int(int64_t(tasks) * thread / size()), std::memory_order_relaxed);
    shares_[thread].end = int(int64_t(tasks) * (thread + 1) / size());
  }
  work_ = &work;
  ++round_;
  round_.notify_all();
  take_tasks(0);
  ++round_;
  while (!spin_until([&] { return helpers_ == 0; })) continue;
}

void Pool::take_tasks(int thread) {
  for (int i = 0; i < size(); ++i) {
    Share& share = shares_[(thread + i) % size()];
    for (int task; (task = share.next++) < share.end;) (*work_)(task, thread);
  }
}

void Pool::serve(int thread) {
  for (uint32_t seen = 0; !stopping_;) {
    if (!spin_until([&] { return round_ != seen; })) round_.wait(seen);
    seen = round_;
    if (seen % 2 == 0) continue;
    ++helpers_;
    if (round_ == seen) take_tasks(thread);  // still open, and now `run` will wait for us
    --helpers_;
  }
}

}  // namespace outrider
