// Kernels that steer a graph's conditional nodes.

extern "C" __global__ void set_condition(cudaGraphConditionalHandle condition, const unsigned *value) {
    cudaGraphSetConditional(condition, *value);
}

// Keeps a loop going until `left` reaches zero.
extern "C" __global__ void count_down(cudaGraphConditionalHandle condition, unsigned *left) {
    cudaGraphSetConditional(condition, --*left > 0);
}
