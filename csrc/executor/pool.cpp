#include "executor/pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "require.h"

namespace outrider {
namespace {

// Long enough to bridge the Python between two passes: waking a thread costs more than an
// operation.
constexpr auto kSpinTime = std::chrono::milliseconds(5);

// Of what is left of a share, a thread takes one task in so many at once. Taking is an atomic
// write, which stalls its reads from memory, and a run of tasks reads in order.
constexpr int kTakenPart = 4;

// Spins until `ready`, and returns false if kSpinTime passes first.
template <class Ready>
bool spin_until(Ready ready, Upcoming::Fetcher& fetcher) {
  do {
    if (ready()) return true;
  } while (fetcher.step());
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 256; ++i) {
      if (ready()) return true;
      if (fetcher.step()) continue;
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

uint64_t tagged(uint32_t round, int count) { return uint64_t(round) << 32 | uint32_t(count); }
uint32_t round_of(uint64_t word) { return uint32_t(word >> 32); }
int count_of(uint64_t word) { return int(uint32_t(word)); }

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

Pool::Pool(int threads, std::vector<MemoryNode> nodes)
    : shares_(checked(threads)), nodes_(std::move(nodes)), forks_seen_(forks) {
  const auto holds_all = [&](const MemoryNode& node) {
    return node.cpus.size() >= size_t(threads);
  };
  if (nodes_.size() == 1 || std::any_of(nodes_.begin(), nodes_.end(), holds_all)) nodes_.clear();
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
  sleepers_ = 0;
  return true;
}

void Pool::stop() {
  const bool forked = forks_seen_ != forks;  // then a thread that is gone may hold the lock
  const auto lock = forked ? std::unique_lock<std::mutex>() : std::unique_lock(running_);
  forget_threads_after_fork();
  stopping_ = true;
  wake_sleepers();
  for (std::thread& worker : std::exchange(workers_, {})) worker.join();
}

void Pool::run(int tasks, const Work& work) {
  if (tasks == 1) return work(0, 0);
  std::lock_guard lock(running_);
  if (recording_) return run_recorded(tasks, work);
  if (forget_threads_after_fork() && !stopping_) start();
  const Tagged job = tagged(++round_, tasks);
  work_ = &work;
  finished_.store(0, std::memory_order_relaxed);
  job_ = job;
  if (sleepers_) wake_sleepers();
  work_on(job, 0);
  // Workers help only a few others, so what is left of an absent thread's share is the caller's.
  for (int owner = 1; owner < size() && finished_ < tasks; ++owner) {
    if (const int count = take_tasks(job, owner, 0)) finished_ += count;
  }
  Upcoming::Fetcher fetcher(upcoming_, 0, size());
  while (!spin_until([&] { return finished_ == tasks; }, fetcher)) continue;
}

// A thread helps those that are 1, 2, 4 and so on places after it, so few touch any one counter.
void Pool::work_on(Tagged job, int thread) {
  int count = take_tasks(job, thread, thread);
  for (int distance = 1; distance < size(); distance *= 2) {
    count += take_tasks(job, (thread + distance) % size(), thread);
  }
  if (count) finished_ += count;
}

// A counter that is tagged with an earlier round stands for 0, so nobody has to reset it.
int Pool::take_tasks(Tagged job, int owner, int thread) {
  const auto start_of = [&](int share) { return int(int64_t(count_of(job)) * share / size()); };
  const int first = start_of(owner), end = start_of(owner + 1);
  std::atomic<Tagged>& counter = shares_[owner].taken;
  int count = 0;
  for (Tagged seen = counter; first < end;) {
    const bool begun = round_of(seen) == round_of(job);
    const int taken = begun ? count_of(seen) : 0;
    if (first + taken == end || (!begun && job_ != job)) break;  // this thread may have come late
    const int more = std::max(1, (end - first - taken) / kTakenPart);
    if (const Tagged next = tagged(round_of(job), taken + more);
        counter.compare_exchange_weak(seen, next)) {
      // The round cannot end before these tasks have.
      for (int task = first + taken; task < first + taken + more; ++task) (*work_)(task, thread);
      seen = next;
      count += more;
    }
  }
  return count;
}

void Pool::serve(int thread) {
  for (size_t n = 0; n < nodes_.size(); ++n) {
    if (before_node(n, size()) <= size_t(thread) && size_t(thread) < before_node(n + 1, size())) {
      pin_this_thread(nodes_[n]);
    }
  }
  Upcoming::Fetcher fetcher(upcoming_, thread, size());
  for (Tagged seen = 0; !stopping_;) {
    const auto called = [&] { return job_ != seen || stopping_; };
    if (!spin_until(called, fetcher)) {
      ++sleepers_;
      if (const uint32_t alarms = alarms_; !called()) alarms_.wait(alarms);
      --sleepers_;
    }
    work_on(seen = job_, thread);
  }
}

void Pool::wake_sleepers() {
  ++alarms_;
  alarms_.notify_all();
}

// Divides threads or bytes among the nodes by their processors, and returns what the first n get.
size_t Pool::before_node(size_t n, size_t total) const {
  size_t before = 0, all = 0;
  for (size_t i = 0; i < nodes_.size(); ++i) {
    all += nodes_[i].cpus.size();
    if (i < n) before = all;
  }
  return total * before / std::max<size_t>(all, 1);
}

void Pool::place(Striped memory) const {
  const size_t bytes = memory.bytes / memory.streams;
  for (size_t n = 0; n < nodes_.size(); ++n) {
    const size_t first = before_node(n, bytes), end = before_node(n + 1, bytes);
    for (int stream = 0; stream < memory.streams; ++stream) {
      move_to_node(memory.data + stream * bytes + first, end - first, nodes_[n]);
    }
  }
}

void Pool::record() {
  std::lock_guard lock(running_);
  recording_ = true;
}

std::vector<Recording> Pool::take_recordings() {
  std::lock_guard lock(running_);
  return std::exchange(recordings_, {});
}

void Pool::run_recorded(int tasks, const Work& work) {
  Recording& recording = recordings_.emplace_back(Recording{now(), std::vector<double>(tasks)});
  for (int task = 0; task < tasks; ++task) {
    work(task, 0);
    recording.ends[task] = now();
  }
}

}  // namespace outrider
