// Element-wise kernels over strided tensors, for the examples.

#include <cuda_fp16.h>

struct Layout {
    unsigned rank, len;
    unsigned shape[4], strides[4];
};

__device__ static unsigned element() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ static unsigned locate(unsigned index, const Layout &layout) {
    unsigned offset = 0;
    for (unsigned axis = layout.rank; axis-- > 0; index /= layout.shape[axis])
        offset += index % layout.shape[axis] * layout.strides[axis];
    return offset;
}

extern "C" __global__ void affine(float *x, Layout layout, float scale, float shift) {
    if (element() >= layout.len) return;
    float &value = x[locate(element(), layout)];
    value = value * scale + shift;
}

extern "C" __global__ void gather_f32(const float *in, Layout layout, float *out) {
    if (element() < layout.len) out[element()] = in[locate(element(), layout)];
}

extern "C" __global__ void gather_f16(const float *in, Layout layout, __half *out) {
    if (element() < layout.len) out[element()] = __float2half(in[locate(element(), layout)]);
}
