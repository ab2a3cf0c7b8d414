// Runs a list of stages, each cut into tiles, on the calling thread and its helpers.
//
// A stage is over when its tiles are, not when every thread has arrived. So a thread that lost its
// core to the router delays the others only by the tile that it holds, and catches up afterwards.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenloom {

struct Stage {
  std::function<long()> plan;  // checks this run's indices and returns its number of tiles; may throw
  std::function<void(long tile, float* scratch)> run;
};

class ThreadPool {
 public:
  explicit ThreadPool(long threads);
  ~ThreadPool();

  long threads() const { return threads_; }
  // Plans every stage before it runs any. Each thread's scratch has at least `scratch_floats`.
  void run(const std::vector<Stage>& stages, long scratch_floats);

 private:
  struct alignas(64) Counter { std::atomic<long> value; };
  struct alignas(64) Line { float floats[16]; };

  void serve(long thread);
  void work(long thread);

  const long threads_;
  std::mutex one_run_;
  std::vector<std::thread> helpers_;
  std::vector<std::vector<Line>> scratch_;

  const std::vector<Stage>* stages_ = nullptr;
  std::vector<long> tiles_;
  // For each stage: the next tile of every thread's share, then the number of tiles done.
  std::vector<Counter> counters_;

  alignas(64) std::atomic<uint32_t> generation_ = 0;  // odd while a run is open to helpers
  alignas(64) std::atomic<long> inside_ = 0;
  std::atomic<bool> closing_ = false;
};

}  // namespace tokenloom
