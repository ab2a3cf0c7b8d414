// The thread pool: each thread takes tiles from its own share of a stage, then from the others'.
#include "thread_pool.h"

#include <chrono>

namespace tokenloom {
namespace {

using Clock = std::chrono::steady_clock;
// Long enough to bridge the Python between two steps. After that a helper sleeps and uses no CPU.
constexpr auto kLinger = std::chrono::microseconds(1500);

// Spins briefly, then offers the core to whoever wants it between looks.
template <class Done>
void wait_until(Done done) {
  for (long spins = 0; !done(); spins++) {
    if (spins > 200) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

}  // namespace

ThreadPool::ThreadPool(long threads) : threads_(threads), scratch_(threads) {
  for (long thread = 1; thread < threads; thread++) helpers_.emplace_back([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  closing_ = true;
  generation_ += 2;
  generation_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::run(const std::vector<Stage>& stages, long scratch_floats) {
  std::lock_guard lock(one_run_);
  bool shared = false;
  tiles_.clear();
  for (const Stage& stage : stages) shared |= tiles_.emplace_back(stage.plan()) > 1;

  for (auto& lines : scratch_)
    if ((long)lines.size() * 16 < scratch_floats) lines.resize(scratch_floats / 16 + 1);
  if (counters_.size() < stages.size() * (threads_ + 1)) counters_ = std::vector<Counter>(stages.size() * (threads_ + 1));
  for (size_t s = 0; s < stages.size(); s++) {
    Counter* counters = &counters_[s * (threads_ + 1)];
    for (long t = 0; t < threads_; t++) counters[t].value.store(tiles_[s] * t / threads_, std::memory_order_relaxed);
    counters[threads_].value.store(0, std::memory_order_relaxed);
  }
  stages_ = &stages;
  if (!shared) return work(0);

  generation_++;
  generation_.notify_all();
  work(0);
  generation_++;
  wait_until([&] { return inside_ == 0; });
}

void ThreadPool::serve(long thread) {
  for (uint32_t seen = 0; !closing_;) {
    const auto until = Clock::now() + kLinger;
    wait_until([&] { return generation_ != seen || Clock::now() > until; });
    generation_.wait(seen);
    seen = generation_;
    if (seen % 2 == 0) continue;
    // Enter, then look again: either `run` sees this helper inside, or the helper sees the run closed.
    inside_++;
    if (generation_ == seen) work(thread);
    inside_--;
  }
}

void ThreadPool::work(long thread) {
  float* scratch = scratch_[thread].data()->floats;
  for (size_t s = 0; s < tiles_.size(); s++) {
    Counter* counters = &counters_[s * (threads_ + 1)];
    std::atomic<long>& done = counters[threads_].value;
    const long tiles = tiles_[s];
    long finished = 0;
    for (long turn = 0; turn < threads_; turn++) {
      const long share = (thread + turn) % threads_, end = tiles * (share + 1) / threads_;
      std::atomic<long>& next = counters[share].value;
      while (next.load(std::memory_order_relaxed) < end) {
        const long tile = next.fetch_add(1, std::memory_order_relaxed);
        if (tile >= end) break;
        (*stages_)[s].run(tile, scratch);
        finished++;
      }
    }
    if (finished) done.fetch_add(finished, std::memory_order_release);
    wait_until([&] { return done.load(std::memory_order_acquire) == tiles; });
  }
}

}  // namespace tokenloom
