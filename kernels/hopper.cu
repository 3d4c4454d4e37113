// Kernels that need a launch attribute.

#include <cooperative_groups.h>
namespace cg = cooperative_groups;

// Each block writes the number of the next block in its cluster, read from that one's shared memory.
extern "C" __global__ void ring(unsigned *out) {
    __shared__ unsigned own;
    auto cluster = cg::this_cluster();
    own = blockIdx.x;
    cluster.sync();
    out[blockIdx.x] = *cluster.map_shared_rank(&own, (cluster.block_rank() + 1) % cluster.num_blocks());
    cluster.sync();
}

// Each block writes the count of all blocks, which it can know only after a barrier for the grid.
extern "C" __global__ void census(unsigned *count, unsigned *out) {
    atomicAdd(count, 1);
    cg::this_grid().sync();
    out[blockIdx.x] = *(volatile unsigned *)count;
}

// Lets the next kernel start, and sets words[1] if that sets words[0] within about 50 ms.
extern "C" __global__ void invite(volatile unsigned *words) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (int round = 0; round < 500 && words[0] == 0; round++) __nanosleep(100000);
    words[1] = words[0];
}

// Sets words[0] at once, and copies words[1] to words[2] after the kernel before it has ended.
extern "C" __global__ void follow(volatile unsigned *words) {
    words[0] = 1;
    asm volatile("griddepcontrol.wait;" ::: "memory");
    words[2] = words[1];
}
