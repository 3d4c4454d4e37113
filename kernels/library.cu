// Variables of each kind, for the tests and the tour of a library.

__device__ unsigned calls = 7;
__constant__ float weights[4] = {1, 2, 3, 4};
__managed__ int balance[2] = {-1, 1};

extern "C" __global__ void weigh(const float *x, float *y, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = weights[i % 4] * x[i];
    if (i == 0) calls += 1, balance[1] += balance[0];
}

namespace tour {
template <class T> __global__ void __launch_bounds__(128) reverse(T *x) {
    __shared__ T tile[128];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}
template __global__ void reverse(float *);
}
