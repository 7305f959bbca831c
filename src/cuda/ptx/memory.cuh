// Shared memory, and atomic access.
#pragma once

#include "cuda/ptx/basic.cuh"

namespace ioattn::cuda::ptx {

struct alignas(8) Float2 {
  float values[2];
};

struct alignas(16) Float4 {
  float values[4];
};

/// Returns the block's dynamic shared memory.
template <class Layout>
IOATTN_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) char bytes[];
  return *reinterpret_cast<Layout*>(bytes);
}

IOATTN_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

/// Stores four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix
/// i / 8.
IOATTN_DEVICE void stmatrix(u32 address, const u32 (&matrices)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

/// Reverses stmatrix, and transposes each matrix if asked.
template <bool kTransposed>
IOATTN_DEVICE void ldmatrix(u32 address, u32 (&matrices)[4]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(address)
                 : "memory");
  }
}

/// This serves a pointer that the compiler cannot trace to global memory.
IOATTN_DEVICE void store_global(float* address, float x) {
  asm volatile("st.global.f32 [%0], %1;" ::"l"(address), "f"(x));
}

IOATTN_DEVICE void store_global(void* address, const u32 (&words)[4]) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
               "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

/// The kernel must not write this global memory, as the load may overtake any store.
IOATTN_DEVICE void load_read_only(const void* address, u32 (&words)[4]) {
  asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(address));
}

/// Bypasses the L1 cache, and so sees what other blocks have written.
IOATTN_DEVICE Float4 load_fresh(const Float4* address) {
  Float4 x;
  asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.values[0]), "=f"(x.values[1]), "=f"(x.values[2]), "=f"(x.values[3])
               : "l"(address)
               : "memory");
  return x;
}

IOATTN_DEVICE u64 load_fresh(const u64* address) {
  u64 x;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(x) : "l"(address) : "memory");
  return x;
}

inline constexpr int kLineBytes = 128;

/// The L2 cache drops the line without writing it to memory, which leaves it undefined.
IOATTN_DEVICE void discard_line(void* line) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

IOATTN_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

IOATTN_DEVICE int fetch_and_add(int* counter, int amount) {
  int old;
  asm volatile("atom.relaxed.gpu.add.s32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(counter), "r"(amount)
               : "memory");
  return old;
}

IOATTN_DEVICE int fetch_and_add_shared(int* counter, int amount) {
  asm volatile("atom.relaxed.cta.shared.add.s32 %0, [%1], %0;"
               : "+r"(amount)
               : "r"(shared_address(counter))
               : "memory");
  return amount;
}

IOATTN_DEVICE void compare_and_swap(u64* word, u64 expected, u64 value) {
  asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %0, %2;"
               : "+l"(expected)
               : "l"(word), "l"(value)
               : "memory");
}

/// Adds one and returns the count before, as both a release and an acquire.
IOATTN_DEVICE u64 count_in_order(u64* count) {
  u64 old;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(old) : "l"(count) : "memory");
  return old;
}

IOATTN_DEVICE u32 fetch_and_or(u32* shared_word, u32 bits) {
  asm volatile("atom.relaxed.cta.shared.or.b32 %0, [%1], %0;"
               : "+r"(bits)
               : "r"(shared_address(shared_word))
               : "memory");
  return bits;
}

IOATTN_DEVICE void atomic_min(int* least, int x) {
  asm volatile("red.relaxed.gpu.min.s32 [%0], %1;" ::"l"(least), "r"(x) : "memory");
}

IOATTN_DEVICE void atomic_max(int* largest, int x) {
  asm volatile("red.relaxed.gpu.global.max.s32 [%0], %1;" ::"l"(largest), "r"(x) : "memory");
}

IOATTN_DEVICE void atomic_add(float* sum, float x) {
  asm volatile("red.relaxed.gpu.global.add.f32 [%0], %1;" ::"l"(sum), "f"(x) : "memory");
}

IOATTN_DEVICE void atomic_add(double* sum, double x) {
  asm volatile("red.relaxed.gpu.global.add.f64 [%0], %1;" ::"l"(sum), "d"(x));
}

IOATTN_DEVICE void atomic_add(int* count, int x) {
  asm volatile("red.relaxed.gpu.global.add.s32 [%0], %1;" ::"l"(count), "r"(x) : "memory");
}

/// The vector form needs sm_90.
IOATTN_DEVICE void atomic_add(Float4* sum, const Float4& x) {
  asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sum),
               "f"(x.values[0]), "f"(x.values[1]), "f"(x.values[2]), "f"(x.values[3])
               : "memory");
}

IOATTN_DEVICE int load_acquire(const int* flag) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

/// Makes a release of each atomic that follows.
IOATTN_DEVICE void release_to_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

IOATTN_DEVICE void add_release(int* flag, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(flag), "r"(amount) : "memory");
}

}  // namespace ioattn::cuda::ptx
