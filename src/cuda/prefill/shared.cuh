// The prefill kernel's shared memory. prefill.cuh explains the barriers' arrival counts.
#pragma once

#include "cuda/decode/shown_tiles.cuh"
#include "cuda/prefill/gather.cuh"
#include "cuda/prefill/params.h"
#include "cuda/sm90/forward_consumer.cuh"

namespace ioattn::cuda::prefill {

struct WorkTile : decode::Place {
  int steps;          ///< It is -1 after the last work tile.
  int idle_steps[3];  ///< Each group sits out this many first steps.
  int last_key;       ///< The last tile starts here. The steps go backwards from it.
  int read_once;
  rules::Span wanted;  ///< By its position, some row sees each of these keys.
  rules::Span boxed;   ///< TMA may load a tile that lies within these.
};

template <KernelTraits kTraits, Tile kTile>
using ShownTiles = decode::ShownTiles<kTraits.features.mask_mod != 0, kTile.forward.keys>;

/// This flag joins those of Masks if a key of the tile has no page.
inline constexpr int kLostKeys = 4;

/// Says where the keys and values of some steps lie. A producer's instructions hold up the softmax
/// of the consumer warps that share its scheduler, so one of these serves as many steps as it can.
template <int kKeys>
struct alignas(16) Run {
  union {
    /// With `has_boxes`, each is the first of a box. They go from the last keys to the first.
    alignas(8) rules::Slot slots[32];
    /// Otherwise there is one step, and K and V each have an address for every row.
    RowAddress addresses[2][kKeys];
  };
  int steps;  ///< It is 0 after the last run.
  int has_boxes;
  int key;            ///< The first step starts here.
  int until_request;  ///< The next work tile is requested after this many of the steps, if ever.
  rules::Span unmasked;
  int kv_head;
  int lost;       ///< It is kLostKeys or 0.
  int read_once;  ///< No other work tile reads these keys.
};

/// An 8-bit panel arrives in the first of the two panels that it is widened into.
IOATTN_RULE int panel_step(Tile tile) { return tile.eight_bits != 0 ? 2 : 1; }

template <KernelTraits kTraits, Tile kTile>
struct Shared {
  static constexpr sm90::ForwardTile kShape = kTile.forward;
  static constexpr int kThreads = kTile.threads();
  static constexpr int kWarps = kShape.groups * sm90::kGroupWarps;
  static constexpr int kWideningWarps = sm90::kGroupWarps / 2;  ///< K and V each have this many.
  static constexpr int kRunStages = 3;
  static constexpr bool kWidens = kTile.eight_bits != 0;

  sm90::SharedTile<sm90::kGroupRows, kTraits.dim> q[kShape.groups][kShape.query_stages];
  sm90::SharedTile<kShape.keys, kTraits.dim> k[kShape.key_stages];
  sm90::SharedTile<kShape.keys, kTraits.v_dim> v[kShape.key_stages];
  sm90::SharedTile<kWarpRows, sm90::kPanelColumns> epilogue_buffers[kWarps];
  Run<kShape.keys> runs[kRunStages];
  alignas(16) RowAddress query_addresses[sm90::kGroupRows];
  sm90::Pipeline<kRunStages> run_pipeline;
  sm90::KeyMetadata stage_metadata[kShape.key_stages];
  sm90::Pipeline<kShape.query_stages> q_pipelines[kShape.groups];
  sm90::Pipeline<kShape.key_stages> k_pipeline, v_pipeline;
  /// With 8 bits, these pass a stage from its loader to its widening warps, in step with "full".
  ptx::Barrier k_loaded[kShape.key_stages], v_loaded[kShape.key_stages];
  sm90::WorkQueue<WorkTile> queue;

  IOATTN_DEVICE void init() {
    constexpr int kFillers = kWidens ? 32 * kWideningWarps : 1;
    for (auto& pipeline : q_pipelines) pipeline.init(1, sm90::kGroupWarps);
    run_pipeline.init(32, 64);
    k_pipeline.init(kFillers, 32 * kWarps);
    v_pipeline.init(kFillers, kWarps);
    for (int stage = 0; kWidens && stage < kShape.key_stages; ++stage) {
      k_loaded[stage].init(1);
      v_loaded[stage].init(1);
    }
    queue.init(32 * (kWarps + 1 + (kWidens ? 2 * kWideningWarps : 0)));
  }
};

}  // namespace ioattn::cuda::prefill
