// Vector arithmetic, for the examples and the benchmark.

__device__ static unsigned element() { return blockIdx.x * blockDim.x + threadIdx.x; }

extern "C" __global__ void saxpy(float a, const float *x, float *y, unsigned n) {
    unsigned i = element();
    if (i < n) y[i] = a * x[i] + y[i];
}

extern "C" __global__ void add(const float *a, const float *b, float *sum, unsigned n) {
    unsigned i = element();
    if (i < n) sum[i] = a[i] + b[i];
}

// Averages each element with its neighbours on a ring.
extern "C" __global__ void smooth(const float *in, float *out, unsigned n) {
    unsigned i = element();
    if (i < n) out[i] = 0.25f * in[(i + n - 1) % n] + 0.5f * in[i] + 0.25f * in[(i + 1) % n];
}

// Adds the elements to `total`. Blocks have a whole number of warps.
extern "C" __global__ void sum(const float *x, float *total, unsigned n) {
    __shared__ float of_warp[32];
    float value = element() < n ? x[element()] : 0.0f;
    for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (unsigned warp = 1; warp < blockDim.x / 32; warp++) value += of_warp[warp];
        atomicAdd(total, value);
    }
}

// Steps a random number generator in each element, which takes a time in proportion to `steps`.
extern "C" __global__ void churn(unsigned *state, unsigned steps, unsigned n) {
    unsigned i = element();
    if (i >= n) return;
    unsigned value = state[i];
    for (unsigned step = 0; step < steps; step++) value = (value ^ value >> 15) * 1664525u + 1013904223u;
    state[i] = value;
}
