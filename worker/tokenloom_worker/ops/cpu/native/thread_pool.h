// Runs a list of stages, each cut into tiles, on the calling thread and its helpers.
//
// A stage is over when its tiles are, not when every thread has arrived. So a thread that lost its
// core to the router delays the others only by the tile that it holds, and catches up afterwards.
//
// Nothing is shared for each tile: a thread claims its own on a cache line of its own. Once a stage it reports to its
// team, and only a team's last report goes to the line that all threads watch.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace tokenloom {

// The least that a stage must read from memory and compute.
struct Cost { double bytes, operations; };

// Tiles read them in order, in so many equal streams side by side. A thread that waits fetches its first ones.
struct StageWeights {
  std::span<const char> bytes;
  const long* streams;  // of the planned run
};

struct Stage {
  std::string name;
  std::function<long()> plan;  // checks this run's indices and returns its number of tiles; may throw
  std::function<void(long tile, float* scratch)> run;
  std::function<Cost()> cost = {};  // of the planned run
  StageWeights weights = {};
  const void* output = nullptr;  // where a slow stage writes, if its name says how much; see `skip_repeats`
};

struct Timing {
  std::string name;
  double seconds;
  Cost cost;
};

class ThreadPool {
 public:
  explicit ThreadPool(long threads);
  ~ThreadPool();

  long threads() const { return threads_; }
  // Plans every stage before it runs any. Each thread's scratch has at least `scratch_floats`.
  void run(const std::vector<Stage>& stages, long scratch_floats);
  // Returns the stages that were timed since the last call, and says whether to time the next ones.
  std::vector<Timing> time_stages(bool on);
  // While this is on, a run leaves out each stage that has the name and the output of an earlier one. It then touches the
  // same memory in a fraction of the time, and its results mean nothing.
  void skip_repeats(bool on);
  // No run follows at once, so the helpers should leave their cores to whoever passes the result on.
  void idle() { idle_.store(true, std::memory_order_relaxed); }

 private:
  using Clock = std::chrono::steady_clock;
  struct alignas(128) Counter { std::atomic<uint64_t> value = 0; };  // CPUs fetch lines in pairs
  struct alignas(64) Line { float floats[16]; };
  struct Planned {
    const Stage* stage;
    long tiles, tiles_so_far;
    StageWeights next_weights;
  };

  void serve(long thread);
  void work(long thread);
  long first_tile(long tiles, long thread) const;
  long take_share(long index, long owner, bool own, float* scratch);
  void take_team(long index, long team, long thread, float* scratch);

  const long threads_;
  std::mutex one_run_;
  std::vector<std::thread> helpers_;
  std::vector<std::vector<Line>> scratch_;

  std::vector<Planned> planned_;  // the stages that have tiles
  std::vector<Counter> claims_;   // by thread: a stage, and how many tiles are taken from each end of the share
  std::vector<Counter> reports_;  // by team: how many of its tiles are done in this stage
  Counter done_;                  // tiles of whole teams, in this run

  Counter inside_;
  alignas(128) std::atomic<uint32_t> generation_ = 0;  // odd while a run is open to helpers
  std::atomic<bool> closing_ = false;
  std::atomic<bool> idle_ = false;

  alignas(128) bool timed_ = false;
  bool skips_repeats_ = false;
  std::vector<Clock::time_point> ends_;
  std::vector<Timing> timings_;
};

}  // namespace tokenloom
