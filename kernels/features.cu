// Kernels for textures, surfaces, tensor maps and partitions of the GPU.

extern "C" __global__ void sample(cudaTextureObject_t texture, float x, float y, float *out) {
    *out = tex2D<float>(texture, x, y);
}

extern "C" __global__ void fetch(cudaTextureObject_t texture, int index, uchar4 *out) {
    *out = tex1Dfetch<uchar4>(texture, index);
}

extern "C" __global__ void double_volume(cudaSurfaceObject_t surface) {
    int x = threadIdx.x * sizeof(int), y = threadIdx.y, z = threadIdx.z;
    surf3Dwrite(2 * surf3Dread<int>(surface, x, y, z), surface, x, y, z);
}

// Sets a flag for the multiprocessor that each block runs on.
extern "C" __global__ void mark_multiprocessor(unsigned *flags) {
    unsigned id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id));
    flags[id] = 1;
    __nanosleep(20000);
}

struct alignas(64) TensorMap { unsigned long long words[16]; };

__device__ static unsigned shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// One thread moves a tile of 32 words from (x, y) of one tensor to the corner of another.
extern "C" __global__ void move_tile(const __grid_constant__ TensorMap from, const __grid_constant__ TensorMap to, int x, int y) {
    __shared__ alignas(128) unsigned tile[32];
    __shared__ unsigned long long barrier;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared(&barrier)));
    asm volatile("fence.proxy.async;");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 128;" ::"r"(shared(&barrier)));
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(shared(tile)), "l"(&from), "r"(x), "r"(y), "r"(shared(&barrier)) : "memory");
    unsigned arrived = 0;
    for (int round = 0; round < 100000 && !arrived; round++)
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
                     : "=r"(arrived) : "r"(shared(&barrier)) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %1}], [%2];" ::"l"(&to), "r"(0), "r"(shared(tile)) : "memory");
    asm volatile("cp.async.bulk.commit_group;");
    asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}
