// Ordinary mistakes, each beside its correct twin. CASE(name) makes the kernels name_wrong and name_right.
// `in` has the numbers from 0 to 255.

#include <cooperative_groups.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/barrier>
#include <cuda_pipeline.h>

namespace cg = cooperative_groups;

#define CASE(name)                                                                                              \
    template <bool wrong> __device__ __forceinline__ void name(unsigned *out, const unsigned *in, unsigned t);  \
    extern "C" __global__ void name##_wrong(unsigned *out, const unsigned *in) { name<true>(out, in, threadIdx.x); } \
    extern "C" __global__ void name##_right(unsigned *out, const unsigned *in) { name<false>(out, in, threadIdx.x); } \
    template <bool wrong> __device__ __forceinline__ void name(unsigned *out, const unsigned *in, unsigned t)

constexpr unsigned ALL = 0xffffffff;

// Races

CASE(read_later_thread) {
    __shared__ unsigned tile[64];
    tile[t] = 0;
    __syncthreads();
    tile[t] = in[t];
    if (!wrong) __syncthreads();
    out[t] = tile[min(t + 32, 63)];
}

// In the emulator's schedule, the wrong one gives the right answer.
CASE(read_earlier_thread) {
    __shared__ unsigned tile[64];
    tile[t] = in[t];
    if (!wrong) __syncthreads();
    out[t] = tile[t / 2];
}

CASE(overwrite_tile) {
    __shared__ unsigned tile[64];
    unsigned sum = 0;
    for (unsigned round = 0; round < 2; round++) {
        tile[t] = in[64 * round + t];
        __syncthreads();
        sum += tile[63 - t];
        if (!wrong) __syncthreads();
    }
    out[t] = sum;
}

CASE(within_warp) {
    __shared__ unsigned tile[64];
    tile[t] = in[t];
    if (!wrong) __syncwarp();
    out[t] = tile[t & ~1];
}

CASE(between_warps) {
    __shared__ unsigned tile[64];
    tile[t] = in[t];
    if (wrong) __syncwarp(); else __syncthreads();
    out[t] = tile[t % 32];
}

CASE(global_histogram) {
    if (wrong) out[in[t] % 4]++; else atomicAdd(&out[in[t] % 4], 1);
}

CASE(shared_histogram) {
    __shared__ unsigned bins[4];
    if (t < 4) bins[t] = 0;
    __syncthreads();
    if (wrong) bins[in[t] % 4]++; else atomicAdd(&bins[in[t] % 4], 1);
    __syncthreads();
    if (t < 4) out[t] = bins[t];
}

CASE(count_before_zeroing) {
    __shared__ unsigned count;
    if (t == 0) count = 0;
    if (!wrong) __syncthreads();
    atomicAdd(&count, in[t]);
    __syncthreads();
    if (t == 0) out[0] = count;
}

CASE(read_before_all_counted) {
    __shared__ unsigned count;
    if (t == 0) count = 0;
    __syncthreads();
    atomicAdd(&count, in[t]);
    if (!wrong) __syncthreads();
    if (t == 63) out[0] = count;
}

CASE(store_together) {
    *out = wrong ? in[t] : in[7];
    __threadfence_block();
    out[1 + 64 * blockIdx.x + t] = *out;
}

CASE(neighbouring_bytes) {
    reinterpret_cast<unsigned char *>(out)[wrong ? t / 2 : t] = in[t];
}

CASE(between_blocks) {
    out[64 * blockIdx.x + t] = in[t] + blockIdx.x;
    if (wrong) __syncthreads(); else cg::this_grid().sync();
    out[128 + 64 * blockIdx.x + t] = out[64 * (1 - blockIdx.x) + t];
}

CASE(block_atomic) {
    if (wrong) atomicAdd_block(out, in[t]); else atomicAdd(out, in[t]);
}

// The last block to finish adds up all blocks' results, and resets the counter.
template <class Fence> __device__ __forceinline__ void last_block(unsigned *out, const unsigned *in, Fence fence) {
    __shared__ bool is_last;
    if (threadIdx.x == 0) {
        out[2 + blockIdx.x] = in[blockIdx.x + 1];
        fence();
        is_last = atomicInc(&out[1], gridDim.x) == gridDim.x - 1;
    }
    __syncthreads();
    if (is_last && threadIdx.x < gridDim.x) atomicAdd(out, __ldcg(&out[2 + threadIdx.x]));
    if (is_last && threadIdx.x == 1) out[1] = 0;
}

CASE(missing_fence) {
    last_block(out, in, [] { if (!wrong) __threadfence(); });
}

CASE(narrow_fence) {
    last_block(out, in, [] { if (wrong) __threadfence_block(); else __threadfence(); });
}

CASE(volatile_flag) {
    volatile unsigned *flag = out + 255;
    if (blockIdx.x == 0) {
        out[64 + t] = in[t];
        if (!wrong) __threadfence();
        __syncthreads();
        if (t == 0) *flag = 1;
    } else {
        if (t == 0) while (!*flag) {}
        __threadfence();
        __syncthreads();
        out[t] = out[64 + 63 - t];
    }
}

CASE(spin_lock) {
    if (t != 0) return;
    while (atomicCAS(&out[1], 0, 1)) {}
    __threadfence();
    out[0] += in[5];
    if (!wrong) __threadfence();
    atomicExch(&out[1], 0);
}

CASE(swap_loop) {
    unsigned old = *out, expected;
    if (wrong) *out = max(old, in[t]);
    else do expected = old; while ((old = atomicCAS(out, expected, max(expected, in[t]))) != expected);
}

CASE(reuse_cub_storage) {
    using Reduce = cub::BlockReduce<unsigned, 64>;
    __shared__ typename Reduce::TempStorage storage;
    unsigned first = Reduce(storage).Sum(in[t]);
    if (!wrong) __syncthreads();
    unsigned second = Reduce(storage).Sum(in[64 + t]);
    if (t == 0) *out = first + second;
}

CASE(copy_without_barrier) {
    __shared__ unsigned tile[64];
    __pipeline_memcpy_async(&tile[t], &in[t], 4);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    if (!wrong) __syncthreads();
    out[t] = tile[t / 2];
}

CASE(arrive_without_wait) {
    __shared__ unsigned tile[64];
    #pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (t == 0) init(&barrier, 64);
    __syncthreads();
    tile[t] = in[t];
    auto token = barrier.arrive();
    if (!wrong) barrier.wait(std::move(token));
    out[t] = tile[t / 2];
}

// Uninitialised memory. In these, `out` starts so.

CASE(add_to_unzeroed) {
    float *sums = reinterpret_cast<float *>(out);
    sums[t] = (wrong ? sums[t] : 0) + in[t + 1];
}

CASE(count_in_unzeroed) {
    if (!wrong && t == 0) *out = 0;
    __syncthreads();
    atomicAdd(out, in[t]);
}

CASE(partly_filled_tile) {
    __shared__ unsigned tile[64];
    if (t < 50 || !wrong) tile[t] = t < 50 ? in[t] : 0;
    __syncthreads();
    if (t != 0) return;
    unsigned sum = 0;
    for (unsigned each : tile) sum += each;
    *out = sum;
}

CASE(local_array) {
    unsigned counts[40];
    for (unsigned index = 0; index < in[wrong ? 8 : 40]; index++) counts[index] = 2;
    out[t] = 3 * counts[in[t] % 40];
}

CASE(branch_on_garbage) {
    __shared__ unsigned flags[64];
    if (t % 2 == 1 || !wrong) flags[t] = t % 2 == 0;
    __syncthreads();
    if (flags[t ^ 1] != 1) out[t] = in[9];
}

CASE(index_by_garbage) {
    __shared__ unsigned places[64];
    if (t < 63 || !wrong) places[t] = t;
    __syncthreads();
    out[t] = in[places[63 - t] % 256];
}

// The right one copies a struct's padding, and computes on garbage whose result it does not use.
CASE(harmless_garbage) {
    struct alignas(8) Padded { unsigned char small; unsigned large; };
    __shared__ Padded padded[64];
    __shared__ unsigned tile[64], doubled[64];
    padded[t].small = 4, padded[t].large = in[t];
    if (t < 50) tile[t] = in[t];
    __syncthreads();
    doubled[t] = 2 * tile[t];
    reinterpret_cast<uint2 *>(out)[64 + t] = reinterpret_cast<uint2 *>(padded)[63 - t];
    __syncthreads();
    if (t < 50 || wrong) out[t] = doubled[wrong ? 63 - t : 49 - t];
}

CASE(copy_without_wait) {
    __shared__ unsigned tile[64];
    __pipeline_memcpy_async(&tile[t], &in[t + 3], 4);
    __pipeline_commit();
    if (!wrong) __pipeline_wait_prior(0);
    __syncthreads();
    out[t] = tile[t];
}

// Bounds. `out` is a view of 256 elements in the middle of a larger buffer.

CASE(write_past_view) {
    if (wrong ? t <= 32 : t < 32) out[8 * t] = in[t + 1];
}

CASE(write_to_input) {
    unsigned *place = wrong ? const_cast<unsigned *>(in) : out;
    place[t] = in[t] + 1;
}

CASE(overrun_shared_array) {
    __shared__ unsigned first[64], second[64];
    first[t] = second[t] = 1;
    __syncthreads();
    if (t == 63) first[in[t] + wrong] = 2;
    __syncthreads();
    out[t] = first[63 - t] + second[t];
}

CASE(halo_before_array) {
    __shared__ unsigned before[64], tile[64];
    before[t] = 1, tile[t] = in[t];
    __syncthreads();
    out[t] = before[63 - t] + (wrong || t > 0 ? tile[int(in[t]) - 1] : 0);
}

// Lanes

CASE(shuffle_from_exited) {
    if (wrong && t % 32 >= 20) return;
    unsigned sum = t % 32 < 20 ? in[t] : 0;
    for (unsigned step = 16; step > 0; step /= 2) sum += __shfl_down_sync(ALL, sum, step);
    if (t == 0) *out = sum;
}

CASE(shuffle_outside_mask) {
    if (t >= 16) return;
    unsigned next = __shfl_down_sync(0xffff, in[t], 1);
    out[t] = wrong || t < 15 ? next : 0;
}

CASE(vote_with_exited) {
    if (t >= 20) return;
    out[t] = __ballot_sync(wrong ? ALL : 0xfffff, in[t] % 2);
}

CASE(outside_own_mask) {
    if (t < (wrong ? 17 : 16)) out[t] = __shfl_sync(0xffff, in[t], 3);
}

CASE(divergent_barrier) {
    __shared__ unsigned even[64], odd[64];
    if (t % 2 == 0) {
        even[t] = in[t + 1];
        if (wrong) __syncthreads();
        out[64 + t] = in[t];
    } else {
        odd[t] = in[t + 1] + 1;
        if (wrong) __syncthreads();
        atomicAdd(&out[128], 1);
    }
    __syncthreads();
    out[t] = t % 2 ? even[t - 1] : odd[t + 1];
}
