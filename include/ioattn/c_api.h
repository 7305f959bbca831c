// The C interface, for C99 and for any language that can call it. Link ioattn::c, which is
// libioattn_c.so. A field means what its namesake in the C++ headers does, and those describe it.
//
// Every struct of arguments starts with struct_size. Zero the struct, set struct_size to its
// sizeof, and set the fields that you need: zero and null always stand for the default. Fields are
// only ever appended, and leave no padding. The library takes those that a shorter struct lacks for
// zero, and returns IOATTN_UNSUPPORTED if a longer one sets any that it does not know.
//
// All functions are thread-safe. None throws, allocates tensor memory or synchronises a GPU. None
// keeps a pointer to a struct, a shape or strides after it has returned.
#ifndef IOATTN_C_API_H_
#define IOATTN_C_API_H_

// NOLINTBEGIN(modernize-*): this header is C.
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Errors

typedef int32_t ioattn_status;

enum {
  IOATTN_OK = 0,
  IOATTN_INVALID_ARGUMENT = 1,
  IOATTN_UNSUPPORTED = 2,    ///< A struct sets a field of a later release.
  IOATTN_OUT_OF_MEMORY = 3,  ///< The host's memory has run out.
  IOATTN_RUNTIME_ERROR = 4,  ///< The driver or NVRTC is missing, has failed or may not compile.
  IOATTN_INTERNAL_ERROR = 5
};

/// Returns the message of this thread's latest failure, or "" if there has been none. It lasts
/// until the thread fails again or ends.
const char* ioattn_last_error(void);

// Tensors

/// These are DLPack's device types and type codes. Pinned memory counts as the CPU's.
enum { IOATTN_CPU = 1, IOATTN_CUDA = 2, IOATTN_CUDA_HOST = 3 };
enum {
  IOATTN_INT = 0,
  IOATTN_FLOAT = 2,
  IOATTN_BFLOAT = 4,
  IOATTN_BOOL = 6,
  IOATTN_FLOAT8_E4M3FN = 10
};

#ifdef DLPACK_DLPACK_H_
typedef DLTensor ioattn_tensor;
#else
/// This has the layout of DLPack's DLTensor, and is that very type if dlpack.h is included first.
typedef struct ioattn_tensor {
  void* data;
  struct {
    int32_t device_type;
    int32_t device_id;
  } device;
  int32_t ndim;
  struct {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;  ///< It must be 1.
  } dtype;
  int64_t* shape;
  int64_t* strides;      ///< They count elements. Null means that the tensor is contiguous.
  uint64_t byte_offset;  ///< The first element lies this far after `data`.
} ioattn_tensor;
#endif

// Options

/// This is a BlockLayout, with the memory that ioattn_prepare() summarises it into. The blocks and
/// that memory must stay unchanged while plans use them.
typedef struct ioattn_block_mask {
  size_t struct_size;
  const ioattn_tensor* blocks;
  int64_t query_block;          ///< Zero stands for 128.
  int64_t key_block;            ///< Zero stands for 128.
  const int64_t* sparse_shape;  ///< It comes from ioattn_pattern_sparse_shape().
  void* prepared;               ///< It lies on the blocks' device.
  size_t prepared_bytes;
} ioattn_block_mask;

/// This is a traced score or mask function, with the members of an ioattn::Function.
typedef struct ioattn_function {
  size_t struct_size;
  const char* code;
  const int64_t* integers;
  size_t num_integers;
  const double* reals;
  size_t num_reals;
  const ioattn_tensor* const* tensors;
  size_t num_tensors;
} ioattn_function;

enum {
  IOATTN_ANCHOR_DEFAULT = 0,
  IOATTN_ANCHOR_END = 1,
  IOATTN_ANCHOR_LENGTH = 2,
  IOATTN_ANCHOR_AT = 3  ///< The first query meets key anchor_position, so 0 is the start.
};

/// An optional number is passed by its address. A flag is on if it is not zero.
typedef struct ioattn_options {
  size_t struct_size;
  const double* scale;
  int32_t causal;
  int32_t anchor;
  int64_t anchor_position;
  const int64_t* window_left;
  const int64_t* window_right;
  const double* softcap;
  double dropout_p;
  const ioattn_tensor* dropout_seed;
  const ioattn_tensor* kv_lengths;
  const ioattn_tensor* cu_seqlens_q;
  const ioattn_tensor* cu_seqlens_k;
  const ioattn_tensor* mask;
  const ioattn_tensor* bias;
  const ioattn_tensor* alibi_slopes;
  const ioattn_tensor* sinks;
  const ioattn_block_mask* block_mask;
  const ioattn_function* score_mod;
  const ioattn_function* mask_mod;
  const ioattn_block_mask* full_blocks;
  int32_t deterministic;
  int32_t allow_tf32;
  int32_t batch_invariant;
  int32_t allow_fp8;
} ioattn_options;

// The tensors of each call. An optional one that is not given is null.

typedef struct ioattn_forward_tensors {
  size_t struct_size;
  const ioattn_tensor* q;    ///< (batch, queries, heads, dim)
  const ioattn_tensor* k;    ///< (batch, keys, kv_heads, dim)
  const ioattn_tensor* v;    ///< (batch, keys, kv_heads, v_dim)
  const ioattn_tensor* out;  ///< (batch, queries, heads, v_dim)
  // These are optional, and (batch, heads, queries).
  const ioattn_tensor* lse;
  const ioattn_tensor* lse_rest;
  const ioattn_tensor* max_scores;
  // These are optional, for inputs of 8 bits, and broadcast to (batch, kv_heads).
  const ioattn_tensor* q_scale;
  const ioattn_tensor* k_scale;
  const ioattn_tensor* v_scale;
} ioattn_forward_tensors;

/// A direction in which a call's inputs change. tangents.h describes these two structs.
typedef struct ioattn_tangents {
  size_t struct_size;
  const ioattn_tensor* q;
  const ioattn_tensor* k;
  const ioattn_tensor* v;
  // These are optional.
  const ioattn_tensor* bias;
  const ioattn_tensor* sinks;
  // Only second derivatives need these.
  const ioattn_tensor* out;
  const ioattn_tensor* lse;
} ioattn_tangents;

typedef struct ioattn_tangent_tensors {
  size_t struct_size;
  const ioattn_tensor* q;
  const ioattn_tensor* k;
  const ioattn_tensor* v;
  const ioattn_tensor* out;
  const ioattn_tensor* lse;
  const ioattn_tangents* along;
  const ioattn_tensor* out_tangent;
  const ioattn_tensor* lse_tangent;
  // The rest are optional.
  const ioattn_tensor* lse_rest;
  const ioattn_tangents* then_along;
} ioattn_tangent_tensors;

typedef struct ioattn_backward_tensors {
  size_t struct_size;
  const ioattn_tensor* q;
  const ioattn_tensor* k;
  const ioattn_tensor* v;
  const ioattn_tensor* out;
  const ioattn_tensor* lse;
  const ioattn_tensor* dout;
  const ioattn_tensor* dq;
  const ioattn_tensor* dk;
  const ioattn_tensor* dv;
  // The rest are optional.
  const ioattn_tensor* lse_rest;
  const ioattn_tensor* dlse;
  const ioattn_tensor* dbias;
  const ioattn_tensor* dsinks;
  /// It has an entry for each of score_mod's tensors, which is null if that needs no gradient.
  const ioattn_tensor* const* dcaptured;
  size_t num_dcaptured;
  const ioattn_tangents* along;
} ioattn_backward_tensors;

typedef struct ioattn_rotary {
  size_t struct_size;
  const ioattn_tensor* cos;
  const ioattn_tensor* sin;
  int32_t interleaved;
  int32_t same_query_position;
} ioattn_rotary;

typedef struct ioattn_cache_tensors {
  size_t struct_size;
  const ioattn_tensor* q;
  const ioattn_tensor* k_cache;
  const ioattn_tensor* v_cache;
  const ioattn_tensor* cache_lengths;
  const ioattn_tensor* out;
  // The rest are optional.
  const ioattn_tensor* lse;
  const ioattn_tensor* max_scores;
  const ioattn_tensor* new_k;
  const ioattn_tensor* new_v;
  const ioattn_tensor* page_table;
  const ioattn_tensor* cache_rows;
  const ioattn_tensor* cache_starts;
  const ioattn_rotary* rotary;
  const ioattn_tensor* k_scale;
  const ioattn_tensor* v_scale;
  const ioattn_tensor* draft_mask;
  int64_t shared_prefix;
  const ioattn_tensor* shared_prefix_tensor;
  const ioattn_tensor* q_scale;
} ioattn_cache_tensors;

/// Each array has num_parts entries.
typedef struct ioattn_merge_tensors {
  size_t struct_size;
  size_t num_parts;
  const ioattn_tensor* const* outs;
  const ioattn_tensor* const* lses;
  const ioattn_tensor* out;
  const ioattn_tensor* lse;
} ioattn_merge_tensors;

typedef struct ioattn_merge_backward_tensors {
  size_t struct_size;
  size_t num_parts;
  const ioattn_tensor* const* outs;
  const ioattn_tensor* const* lses;
  const ioattn_tensor* dout;
  const ioattn_tensor* const* douts;
  const ioattn_tensor* const* dlses;
  const ioattn_tensor* dlse;  ///< It is optional.
} ioattn_merge_backward_tensors;

typedef struct ioattn_classify_tensors {
  size_t struct_size;
  const ioattn_tensor* any;
  const ioattn_tensor* all;
  int64_t queries;
  int64_t keys;
  int64_t query_block;  ///< Zero stands for 128.
  int64_t key_block;    ///< Zero stands for 128.
} ioattn_classify_tensors;

// Plans

/// This is a validated call, which holds its tensors' addresses. Their contents may change between
/// runs. Every run writes the same outputs, so runs must not overlap in time.
typedef struct ioattn_plan ioattn_plan;

/// Two plans need the same workspace if they agree in their shapes, strides, byte offsets, dtypes,
/// device, options and cpu_threads, and every tensor's `data` is a multiple of 16.
typedef struct ioattn_planning {
  size_t struct_size;
  /// Lets any tensor's `data`, and a block mask's `prepared`, be null. Each then stands for aligned
  /// memory of its own. The plan tells its workspace's size and warms up, but does not run.
  /// A latent cache needs an address, which its keys and values share.
  int32_t shapes_only;
  /// A run on the CPU uses at most this many threads. Zero stands for ioattn_cpu_threads().
  int32_t cpu_threads;
} ioattn_planning;

/// Each of these validates a call, and sets *plan to a new plan, or to null if it fails. `options`
/// and `planning` may be null.
ioattn_status ioattn_plan_forward(const ioattn_forward_tensors* tensors,
                                  const ioattn_options* options, const ioattn_planning* planning,
                                  ioattn_plan** plan);
ioattn_status ioattn_plan_backward(const ioattn_backward_tensors* tensors,
                                   const ioattn_options* options, const ioattn_planning* planning,
                                   ioattn_plan** plan);
ioattn_status ioattn_plan_tangent(const ioattn_tangent_tensors* tensors,
                                  const ioattn_options* options, const ioattn_planning* planning,
                                  ioattn_plan** plan);
ioattn_status ioattn_plan_forward_with_cache(const ioattn_cache_tensors* tensors,
                                             const ioattn_options* options,
                                             const ioattn_planning* planning, ioattn_plan** plan);
ioattn_status ioattn_plan_merge(const ioattn_merge_tensors* tensors,
                                const ioattn_planning* planning, ioattn_plan** plan);
ioattn_status ioattn_plan_merge_backward(const ioattn_merge_backward_tensors* tensors,
                                         const ioattn_planning* planning, ioattn_plan** plan);
ioattn_status ioattn_plan_classify_blocks(const ioattn_classify_tensors* tensors,
                                          const ioattn_function* mask_mod,
                                          const ioattn_planning* planning, ioattn_plan** plan);

/// Sets *bytes to the size of the scratch memory that a run needs.
ioattn_status ioattn_plan_workspace_size(const ioattn_plan* plan, size_t* bytes);

/// The workspace lies on the tensors' device, and may have any alignment and content. `stream` is a
/// cudaStream_t or a CUstream, which the CPU ignores.
ioattn_status ioattn_plan_run(const ioattn_plan* plan, void* workspace, size_t workspace_bytes,
                              void* stream);

/// Loads the plan's GPU kernels, so that no run has to compile them.
ioattn_status ioattn_plan_warmup(const ioattn_plan* plan);

/// The plan may be null. Work that it has queued on a stream need not have finished.
void ioattn_plan_destroy(ioattn_plan* plan);

// Block masks

/// Sets *bytes to what `prepared` must hold. The blocks' `data` may be null.
ioattn_status ioattn_prepared_size(const ioattn_block_mask* block_mask, size_t* bytes);

/// Summarises the blocks into `prepared`.
ioattn_status ioattn_prepare(const ioattn_block_mask* block_mask, void* stream);

/// This is one of the layouts of patterns.h, in host memory that it owns.
typedef struct ioattn_pattern ioattn_pattern;

enum { IOATTN_STORAGE_DENSE = 0, IOATTN_STORAGE_SPARSE = 1 };

/// Each of these sets *pattern to a new pattern, or to null if it fails. `stride` and `key_length`
/// may be null.
ioattn_status ioattn_pattern_butterfly(int64_t length, int64_t block_size, int32_t storage,
                                       ioattn_pattern** pattern);
ioattn_status ioattn_pattern_strided(int64_t length, int64_t block_size, const int64_t* stride,
                                     int32_t storage, ioattn_pattern** pattern);
ioattn_status ioattn_pattern_sliding_window(int64_t length, int64_t block_size, int64_t left,
                                            int64_t right, int64_t global_tokens,
                                            const int64_t* key_length, int32_t storage,
                                            ioattn_pattern** pattern);
ioattn_status ioattn_pattern_bigbird(int64_t length, int64_t block_size, int64_t window_blocks,
                                     int64_t global_blocks, int64_t random_blocks, int64_t seed,
                                     int32_t storage, ioattn_pattern** pattern);

/// These two return the fields of an ioattn_block_mask, which last as long as the pattern does.
/// Both give null for a null pattern, and the second does for a dense one.
const ioattn_tensor* ioattn_pattern_blocks(const ioattn_pattern* pattern);
const int64_t* ioattn_pattern_sparse_shape(const ioattn_pattern* pattern);

/// The pattern may be null.
void ioattn_pattern_destroy(ioattn_pattern* pattern);

// The process

/// Returns the library's version, such as "0.1.0".
const char* ioattn_version(void);

/// Returns the number of threads that OpenMP offers the calling thread.
int32_t ioattn_cpu_threads(void);

/// Adds a directory to those searched for NVRTC. It has no effect once NVRTC is loaded.
ioattn_status ioattn_add_compiler_directory(const char* directory);

/// While compiles are forbidden, a run whose kernel is neither loaded nor in the disk cache fails.
ioattn_status ioattn_forbid_compiles(int32_t forbid);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // IOATTN_C_API_H_
