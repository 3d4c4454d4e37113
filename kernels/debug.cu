// Compiled with -G, which keeps every variable in local memory and calls every function.

#include <cooperative_groups.h>

struct Span {
    unsigned *start;
    bool is_odd;
};

__device__ void put(Span span, unsigned at, unsigned value) {
    span.start[at] = value + span.is_odd;
}

extern "C" __global__ void reverse(unsigned *out, const unsigned *in) {
    __shared__ unsigned tile[64];
    auto block = cooperative_groups::this_thread_block();
    tile[block.thread_rank()] = in[block.thread_rank()];
    block.sync();
    put(Span{out, false}, block.thread_rank(), tile[63 - block.thread_rank()]);
}
