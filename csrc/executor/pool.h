// The threads that share an operation.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace outrider {

class Pool {
 public:
  using Work = std::function<void(int task, int thread)>;

  explicit Pool(int threads);  // the caller counts as one
  ~Pool();

  int size() const { return int(shares_.size()); }

  // Runs tasks [0, tasks) and returns when all are done. `work` must not throw.
  //
  // Each thread starts on its own run of neighbouring tasks, which keeps its reads sequential, and
  // then helps the others. So a thread that the system has put aside holds nobody up.
  void run(int tasks, const Work& work);

  void stop();  // ends the threads; from then on the caller of `run` does all the work

 private:
  struct alignas(64) Share {
    std::atomic<int> next;
    int end;
  };

  void serve(int thread);
  void take_tasks(int thread);
  void start();
  bool forget_threads_after_fork();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  unsigned forks_seen_;
  std::mutex running_;
  alignas(64) std::atomic<uint32_t> round_{0};  // odd while workers may join
  std::atomic<int> helpers_{0};
  std::atomic<bool> stopping_{false};
  const Work* work_ = nullptr;
};

}  // namespace outrider
