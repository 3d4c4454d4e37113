// The parts of CUDA C++ that ordinary kernels use, for the tests of the interpreter.
// Each kernel takes 64 words in and gives 64 out, and runs as one block of 64 threads.

#include <cuda_fp16.h>

#define KERNEL(name) extern "C" __global__ void name(const unsigned *in, unsigned *out)
#define T threadIdx.x

struct Pair { unsigned low; unsigned long long high; };

__device__ __noinline__ Pair widen(Pair pair, unsigned char by) { return {pair.low + by, pair.high * by}; }
__device__ __noinline__ unsigned fibonacci(unsigned n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ void increment(unsigned *anywhere) { *anywhere += 1; }
__device__ __noinline__ unsigned twice(unsigned x) { return 2 * x; }
__device__ __noinline__ unsigned square(unsigned x) { return x * x; }

__constant__ unsigned primes[4] = {2, 3, 5, 7};
__device__ unsigned offset = 100;
__device__ unsigned *offset_pointer = &offset;
__device__ unsigned (*operations[2])(unsigned) = {twice, square};

KERNEL(calls) {
    Pair pair = widen({in[T], 1ull << 40}, 3);
    out[T] = pair.low + (unsigned)(pair.high >> 40) + fibonacci(T % 10) + operations[T % 2](T);
}

KERNEL(variables) { out[T] = primes[in[T] % 4] + *offset_pointer; }

KERNEL(generic_pointers) {
    __shared__ unsigned in_shared[64];
    unsigned in_local = in[T];
    in_shared[T] = 10;
    out[T] = 20;
    increment(&in_local), increment(&in_shared[T]), increment(&out[T]);
    out[T] += in_local + in_shared[T];
}

KERNEL(local_sort) {
    unsigned values[8];
    for (int i = 0; i < 8; i++) values[i] = in[(T + i) % 64];
#pragma unroll 1
    for (int i = 1; i < 8; i++)
        for (int j = i; j > 0 && values[j - 1] > values[j]; j--) {
            unsigned larger = values[j - 1];
            values[j - 1] = values[j], values[j] = larger;
        }
    out[T] = values[T % 8];
}

KERNEL(branches) {
    unsigned steps = 0;
    for (unsigned n = in[T] % 50 + 1; n != 1; steps++) n = n % 2 ? 3 * n + 1 : n / 2;
    switch (T % 6) {
        case 0: out[T] = steps; break;
        case 1: out[T] = steps << 3; break;
        case 2: out[T] = ~steps; break;
        case 3: out[T] = steps / 7; break;
        default: out[T] = 0;
    }
}

KERNEL(vectors) {
    if (T < 16) {
        uint4 v = reinterpret_cast<const uint4 *>(in)[T];
        reinterpret_cast<uint4 *>(out)[T] = make_uint4(v.w, v.z, v.y, v.x);
    }
}

KERNEL(narrow_types) {
    out[T] = reinterpret_cast<const signed char *>(in)[T] * reinterpret_cast<const unsigned short *>(in)[T];
}

KERNEL(wide_types) {
    unsigned __int128 big = (unsigned __int128)in[T] << 50 | 0xfffffffffffffull;
    out[T] = (unsigned)((big * big + big) >> 70);
}

KERNEL(barriers) {
    __shared__ unsigned scan[64];
    scan[T] = in[T];
    for (unsigned step = 1; step < 64; step *= 2) {
        __syncthreads();
        unsigned earlier = T >= step ? scan[T - step] : 0;
        __syncthreads();
        scan[T] += earlier;
    }
    out[T] = scan[T] + __syncthreads_count(in[T] & 1) + 100 * __syncthreads_or(T == 63) + 1000 * __syncthreads_and(T);
}

KERNEL(atomics) {
    __shared__ unsigned largest;
    out[T] = largest = 0;
    __syncthreads();
    atomicAdd(&out[in[T] % 8], 1), atomicOr(&out[8], 1u << T % 32), atomicMax(&largest, in[T]);
    atomicInc(&out[9], 9);
    for (unsigned seen = 0, old; (old = atomicCAS(&out[10], seen, seen + 2)) != seen;) seen = old;
    __syncthreads();
    if (T == 0) atomicExch(&out[11], largest);
}

KERNEL(shuffles) {
    unsigned v = in[T];
    out[T] = __shfl_sync(~0u, v, 3) ^ 2 * __shfl_up_sync(~0u, v, 1) ^ 3 * __shfl_down_sync(~0u, v, 2, 8) ^
             5 * __shfl_xor_sync(~0u, v, 5);
}

KERNEL(votes) {
    unsigned odd = __ballot_sync(~0u, in[T] & 1), peers = __match_any_sync(~0u, T / 4);
    if (in[T] & 1) out[T] = __ballot_sync(odd, in[T] & 2) + __all_sync(odd, in[T] & 1);
    else out[T] = peers + __any_sync(~odd, in[T] & 1);
    __syncwarp();
}

KERNEL(mathematics) {
    float x = in[T] % 1000 / 100.0f + 0.1f;
    double y = x;
    out[T] = __float_as_uint(expf(-x) + logf(x) + sinf(x) + sqrtf(x) + powf(x, 0.3f) + tanhf(x) +
                             (float)(exp(-y) + log(y) + cos(y) + 1 / y));
}

KERNEL(halves) {
    __half2 pair = __floats2half2_rn(in[T] % 32, T);
    pair = __hfma2(pair, __float2half2_rn(2), __float2half2_rn(1));
    out[T] = __half2uint_rn(__hadd(__low2half(pair), __high2half(pair)));
}
