// The kernels of one instruction set. The build compiles this file once for each, naming it TL_PATH.
#include "adapters.h"
#include "attention.h"
#include "linear.h"
#include "norm.h"
#include "rotary.h"
#include "rounded.h"
#include "sampling.h"

namespace tokenloom::TL_PATH {

#ifdef TL_BF16_DOT
constexpr bool kRoundsInputs = true;
#else
constexpr bool kRoundsInputs = false;
#endif

static_assert(kTilePanels * kBlockRows * kPanel + kBlockRows * (kBlockDepth + kPanel) <= kScratchFloats);
static_assert(kTileRows <= kMaxTileRows && kTilePanels * kBlockRows * kPanel + kRunSpans * kInputSpan * kPanel / 2 <= kScratchFloats);
static_assert(kBlockDepth % kWidenedDepth == 0 && kWidenedDepth <= kBlockRows * kBlockDepth / kPanel);
static_assert(3 * kMaxAttentionRows * part_floats(kMaxHeadSize) + 2 * kSpan * kMaxHeadSize <= kScratchFloats);

extern const Kernels kernels = {kPanel, kRoundsInputs, plan_linear, linear, embed, coded_linear, round_row, rounded_linear, coded_embed,
                                norm, rotary, attention, merge_attention, sample, score, adapt, activate_row};

}  // namespace tokenloom::TL_PATH
