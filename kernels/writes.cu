// Ways to write through a pointer, and to seem to.

#include <cstdio>

#include <cuda_fp16.h>

__device__ __noinline__ float *advance(const float *p, int n) { return const_cast<float *>(p) + n; }
__device__ __noinline__ void move(const float *from, float *to) { *to = *from; }
__device__ __noinline__ void put(float *to) { *to = 1; }
__device__ __noinline__ void walk(float *p, int n) {
    if (n == 0) *p = 0;
    else walk(p + 1, n - 1), walk(p + 2, n - 1);
}

struct Pair {
    const float *in;
    float *out;
};
struct Node {
    Node *next;
    int value;
};

extern "C" {

__global__ void scatter(const unsigned char *in, const size_t *index, unsigned char *out) { out[index[threadIdx.x]] = in[threadIdx.x]; }
__global__ void atomics(int *added, unsigned *swapped, const int *in) { atomicAdd(added, *in), atomicCAS(swapped, 0, 1); }
__global__ void casts_const_away(const float *p) { *const_cast<float *>(p) = 1; }
__global__ void only_reads(float *in, float *out) { *out = *in; }
__global__ void chooses(float *a, float *b, const int *which) { (*which ? a : b)[0] = 1; }
__global__ void calls(const float *in, float *out) { move(advance(in, 1), advance(out, 2)); }
__global__ void recurses(float *p, const int *n) { walk(p, *n); }
__global__ void calls_indirectly(float *p, void (*f)(float *), const int *which) { (*which ? f : put)(p); }
__global__ void tests_alignment(const float *in, float *out) { out[(size_t)in % 16] = *in; }
__global__ void rounds_up(char *p) { *(char *)(((size_t)p + 15) / 16 * 16) = 1; }
__global__ void shuffles(float *p) { *(float *)__shfl_sync(~0u, (size_t)p, 0) = 1; }
__global__ void shares(float *p) {
    __shared__ float *volatile shared;
    if (threadIdx.x == 0) shared = p;
    __syncthreads();
    *shared = 1;
}
__global__ void stages(const float *in, float *out) {
    __shared__ float tile[32];
    tile[threadIdx.x] = in[threadIdx.x];
    __syncthreads();
    out[threadIdx.x] = tile[31 - threadIdx.x];
}
__global__ void in_struct(Pair pair, const float *other) { *pair.out = *pair.in + *other; }
__global__ void follows_links(Node *node) { node->next->next->value = 1; }
__global__ void prints(const float *p, const float *value) { printf("%p %f", p, *value); }
__global__ void in_assembly(float *p, const float *in) { asm volatile("{ .reg .u64 t; mov.u64 t, %0; st.f32 [t], %1; }" ::"l"(p), "f"(*in)); }

// The newer code writes what the older does not.
__global__ void depends_on_target(float *p) {
#if __CUDA_ARCH__ >= 900
    *p = 1;
#endif
}

}  // extern "C"

__global__ void typed(const float *a, const __half *b, const void *c, const float4 *d, const int *const *e) {}
