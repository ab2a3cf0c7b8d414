// Runs random stages on pools of several sizes. Each tile must run once, and see all that the stage before it wrote.
#include <cstdio>
#include <random>

#include "thread_pool.h"

int main() {
  std::mt19937 random(0);
  for (const long threads : {1, 2, 3, 19, 64}) {
    tokenloom::ThreadPool pool(threads);
    for (int round = 0; round < 20; round++) {
      std::vector<std::vector<long>> marks(6);
      std::vector<tokenloom::Stage> stages;
      for (size_t s = 0; s < marks.size(); s++) {
        marks[s].resize(random() % (round % 2 ? 4 : 200));
        stages.push_back({"mark", [&, s] { return (long)marks[s].size(); }, [&, s](long tile, float*) {
                            marks[s][tile]++;
                            for (size_t i = 0; s && i < marks[s - 1].size(); i++) marks[s][tile] += marks[s - 1][i] != 1;
                          }});
      }
      pool.run(stages, 16);
      for (const auto& stage : marks)
        for (const long mark : stage)
          if (mark != 1) return std::printf("with %ld threads a tile ran twice, never or too early\n", threads), 1;
    }
    std::printf("%ld threads: ok\n", threads), std::fflush(stdout);
  }
}
