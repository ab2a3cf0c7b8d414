// The thread pool: each thread takes tiles from its own share of a stage, then from the others'.
#include "thread_pool.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace tokenloom {
namespace {

// Long enough to bridge the Python between two steps. After that a helper sleeps and uses no CPU.
constexpr auto kLinger = std::chrono::microseconds(1500);
constexpr long kTeam = 8;         // threads
constexpr long kPatience = 200;   // looks, before a waiting thread helps other teams and offers its core
constexpr long kWarmed = 192 << 10;  // bytes of the next weights; they must stay in L2
constexpr long kWarmedAtOnce = 1024;
constexpr int kCountBits = 23;  // a claim is a stage's index and two such counts
constexpr uint64_t kCountMask = (1 << kCountBits) - 1;
constexpr auto kRelaxed = std::memory_order_relaxed;

// Spins briefly, then offers the core to whoever wants it between looks.
void rest(long looks) {
  if (looks > kPatience) std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on most cores
#endif
}

template <class Done>
void wait_until(Done done) {
  for (long looks = 0; !done(); looks++) rest(looks);
}

}  // namespace

ThreadPool::ThreadPool(long threads) : threads_(threads), scratch_(threads), claims_(threads), reports_((threads + kTeam - 1) / kTeam) {
  for (long thread = 1; thread < threads; thread++) helpers_.emplace_back([this, thread] { serve(thread); });
}

ThreadPool::~ThreadPool() {
  closing_ = true;
  generation_ += 2;
  generation_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

std::vector<Timing> ThreadPool::time_stages(bool on) {
  std::lock_guard lock(one_run_);
  timed_ = on;
  return std::exchange(timings_, {});
}

void ThreadPool::skip_repeats(bool on) {
  std::lock_guard lock(one_run_);
  skips_repeats_ = on;
}

void ThreadPool::run(const std::vector<Stage>& stages, long scratch_floats) {
  std::lock_guard lock(one_run_);
  auto start = Clock::now();
  long total = 0, most = 0;
  planned_.clear();
  auto is_repeat = [&](const Stage& stage) {
    return stage.output && std::ranges::any_of(planned_, [&](const Planned& it) { return it.stage->output == stage.output && it.stage->name == stage.name; });
  };
  for (const Stage& stage : stages)
    if (const long tiles = stage.plan(); tiles && !(skips_repeats_ && is_repeat(stage)))
      planned_.push_back({&stage, tiles, total += tiles, {}}), most = std::max(most, tiles);
  if (most > (long)kCountMask || planned_.size() >> (64 - 2 * kCountBits)) throw std::length_error("too many tiles or stages for one run");
  for (long s = (long)planned_.size() - 2; s >= 0; s--)
    planned_[s].next_weights = planned_[s + 1].stage->weights.bytes.empty() ? planned_[s + 1].next_weights : planned_[s + 1].stage->weights;

  for (auto& lines : scratch_)
    if ((long)lines.size() * 16 < scratch_floats) lines.resize(scratch_floats / 16 + 1);
  for (Counter& claim : claims_) claim.value.store(0, kRelaxed);
  done_.value.store(0, kRelaxed);
  if (timed_) ends_.assign(1, Clock::now());

  idle_.store(false, kRelaxed);
  if (most > 1) generation_++, generation_.notify_all();
  work(0);
  if (most > 1) generation_++, wait_until([&] { return inside_.value == 0; });

  for (size_t s = 0; timed_ && s < ends_.size(); start = ends_[s++]) {
    const Stage* stage = s ? planned_[s - 1].stage : nullptr;
    timings_.push_back({stage ? stage->name : "checks", std::chrono::duration<double>(ends_[s] - start).count(), stage && stage->cost ? stage->cost() : Cost{}});
  }
}

void ThreadPool::serve(long thread) {
  for (uint32_t seen = 0; !closing_;) {
    const auto until = Clock::now() + kLinger;
    wait_until([&] { return generation_ != seen || idle_.load(kRelaxed) || Clock::now() > until; });
    generation_.wait(seen);
    seen = generation_;
    if (seen % 2 == 0) continue;
    // Enter, then look again: either `run` sees this helper inside, or the helper sees the run closed.
    inside_.value++;
    if (generation_ == seen) work(thread);
    inside_.value--;
  }
}

long ThreadPool::first_tile(long tiles, long thread) const { return (tiles * std::min(thread, threads_) + threads_ - 1) / threads_; }

// Others take from the far end, since the owner has begun to fetch what its next tile reads.
long ThreadPool::take_share(long index, long owner, bool own, float* scratch) {
  const Planned& planned = planned_[index];
  const long first = first_tile(planned.tiles, owner), end = first_tile(planned.tiles, owner + 1);
  const uint64_t untouched = (uint64_t)index << 2 * kCountBits;
  std::atomic<uint64_t>& claim = claims_[owner].value;
  for (long finished = 0;;) {
    uint64_t seen = claim.load(kRelaxed);
    const uint64_t now = std::max(seen, untouched);
    const long front = first + (now & kCountMask), back = end - (now >> kCountBits & kCountMask);
    if ((long)(now >> 2 * kCountBits) != index || front >= back) return finished;
    if (!claim.compare_exchange_weak(seen, now + (own ? 1 : kCountMask + 1), kRelaxed)) continue;
    planned.stage->run(own ? front : back - 1, scratch);
    finished++;
  }
}

void ThreadPool::take_team(long index, long team, long thread, float* scratch) {
  const long first = team * kTeam, size = std::min(kTeam, threads_ - first), tiles = planned_[index].tiles;
  long finished = 0;
  for (long turn = 0; turn < size; turn++) {
    const long owner = first + (thread % kTeam + turn) % size;
    finished += take_share(index, owner, owner == thread, scratch);
  }
  if (finished && reports_.size() > 1) {
    std::atomic<uint64_t>& report = reports_[team].value;
    const long all = first_tile(tiles, first + size) - first_tile(tiles, first);
    // Not `finished += report.fetch_add(finished)`, for which GCC 12 emits twice the old value.
    if ((long)report.fetch_add(finished, std::memory_order_acq_rel) < all - finished) return;
    report.store(0, kRelaxed);
    finished = all;
  }
  if (finished) done_.value.fetch_add(finished, std::memory_order_release);
}

void ThreadPool::work(long thread) {
  float* scratch = scratch_[thread].data()->floats;
  const long teams = reports_.size(), team = thread / kTeam;
  const char* warming = nullptr;
  long warmed = 0;
  for (long index = 0; index < (long)planned_.size(); index++) {
    const Planned& planned = planned_[index];
    auto over = [&] { return (long)done_.value.load(std::memory_order_acquire) >= planned.tiles_so_far; };
    if (!over()) take_team(index, team, thread, scratch);

    const auto& [weights, planned_streams] = planned.next_weights;
    const long streams = weights.empty() ? 1 : *planned_streams, apart = weights.size() / streams, share = apart / threads_;
    if (const char* own = weights.data() + share * thread; own != warming) warming = own, warmed = 0;
    for (long looks = 0; !over();) {
      if (warmed < std::min(share, kWarmed / streams)) {
        for (const long end = warmed + kWarmedAtOnce / streams; warmed < end; warmed += 64)
          for (long stream = 0; stream < streams; stream++) __builtin_prefetch(warming + stream * apart + warmed, 0, 2);
        continue;
      }
      for (long other = 1; looks == kPatience && other < teams; other++) take_team(index, (team + other) % teams, thread, scratch);
      rest(looks++);
    }
    if (thread == 0 && timed_) ends_.push_back(Clock::now());
  }
}

}  // namespace tokenloom
