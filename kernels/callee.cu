// The other half of caller.cu.

__device__ unsigned offset = 100;

extern "C" __device__ float triple(float x) { return 3 * x; }
