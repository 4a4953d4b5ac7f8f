// The threads that share an operation.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "executor/placement.h"
#include "executor/upcoming.h"

namespace outrider {

// What one call of `Pool::run` did, in seconds of a steady clock.
struct Recording {
  double start;
  std::vector<double> ends;  // of each task; they ran one after another
};

class Pool {
 public:
  using Work = std::function<void(int task, int thread)>;

  // The caller counts as one thread. If no one memory node has processors for all the threads,
  // they are spread over the nodes in order.
  explicit Pool(int threads, std::vector<MemoryNode> nodes = {});
  ~Pool();

  int size() const { return int(shares_.size()); }

  // Runs tasks [0, tasks) and returns when all are done. `work` must not throw.
  //
  // Each thread starts on its own run of neighbouring tasks, which keeps its reads sequential, and
  // then helps the others. So a thread that the system has put aside holds nobody up.
  void run(int tasks, const Work& work);

  void place(Striped) const;  // moves each part to the node of the threads that read it
  void expect(Striped next) { upcoming_.set(next); }  // which threads fetch while they wait

  void stop();  // ends the threads; from then on the caller of `run` does all the work

  // From `record` on, the caller does all the work and times each task, for benchmarks to replay.
  void record();
  std::vector<Recording> take_recordings();

 private:
  // A round's number above a count, so that one atomic word says which round a count belongs to.
  using Tagged = uint64_t;

  struct alignas(128) Share {  // processors fetch cache lines in pairs
    std::atomic<Tagged> taken{0};
  };

  void serve(int thread);
  int take_tasks(Tagged job, int owner, int thread);  // returns how many
  void work_on(Tagged job, int thread);
  void run_recorded(int tasks, const Work& work);
  size_t before_node(size_t n, size_t total) const;
  void wake_sleepers();
  void start();
  bool forget_threads_after_fork();

  std::vector<Share> shares_;
  std::vector<MemoryNode> nodes_;

  // What only the caller touches.
  alignas(128) std::mutex running_;
  std::vector<std::thread> workers_;
  unsigned forks_seen_;
  uint32_t round_ = 0;
  bool recording_ = false;
  std::vector<Recording> recordings_;

  // What the workers wait for.
  alignas(128) std::atomic<Tagged> job_{0};  // the round, and its number of tasks
  const Work* work_ = nullptr;
  std::atomic<bool> stopping_{false};

  alignas(128) Upcoming upcoming_;

  alignas(128) std::atomic<int> finished_{0};  // tasks of this round

  alignas(128) std::atomic<int> sleepers_{0};
  std::atomic<uint32_t> alarms_{0};
};

}  // namespace outrider
