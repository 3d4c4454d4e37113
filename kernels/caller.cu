// Half of a program, for the tests of linking.

extern __device__ unsigned offset;
extern "C" __device__ float triple(float x);

extern "C" __global__ void call_triple(float x, float *out) { *out = triple(x) + offset; }
