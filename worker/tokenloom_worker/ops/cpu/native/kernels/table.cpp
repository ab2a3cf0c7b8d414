// The kernels of one instruction set. The build compiles this file once for each, naming it TL_PATH.
#include "adapters.h"
#include "attention.h"
#include "block_linear.h"
#include "convolution.h"
#include "experts.h"
#include "latent.h"
#include "linear.h"
#include "norm.h"
#include "packed_attention.h"
#include "rotary.h"
#include "rounded.h"
#include "sampling.h"
#include "scale.h"
#include "scale_search.h"
#include "scan.h"
#include "words.h"
#if defined(TL_AVX2)
#include "winograd.h"
#include "word_attention.h"
#endif

namespace tokenloom::TL_PATH {

void coded_embed(const CodedArgs& a, long id, long row) { (a.coding.bits == 16 ? embed_words : embed_codes)(a, id, row); }

#if defined(TL_AVX2)
constexpr auto integer_linear = winograd_linear;
constexpr auto integer_attention = word_attention;
static_assert(kMaxAttentionRows * (3 * part_floats(kMaxHeadSize) + kMaxHeadSize / 2) + kSpan * kMaxHeadSize <= kScratchFloats);
#else
constexpr auto integer_linear = rounded_linear;
constexpr auto integer_attention = nullptr;
#endif

static_assert(kTileRows <= kMaxTileRows && kTilePanels * kBlockRows * kPanel + kRunSpans * kInputSpan * kPanel / 2 <= kScratchFloats);
static_assert(kBlockDepth % kWidenedDepth == 0 && (kTilePanels * kBlockRows + kWidenedDepth) * kPanel <= kScratchFloats);
static_assert(3 * kMaxAttentionRows * part_floats(kMaxHeadSize) + 2 * kSpan * kMaxHeadSize <= kScratchFloats);

extern const Kernels kernels = {kPanel, plan_linear, linear, embed, make_words, coded_linear, round_row, integer_linear,
                                block_span_bytes, plan_blocks, round_blocks, block_linear, coded_embed,
                                norm, rotary, attention, integer_attention, merge_attention, sample, score, adapt, activate_row, scale, route, combine,
                                route_in_groups, latent_rotary, latent_attention, convolve, scan, gate, packed_attention, search_scales};

}  // namespace tokenloom::TL_PATH
