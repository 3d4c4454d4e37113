// The conjugate gradient method for the Poisson equation on a square grid, with zeros around it.

struct State {
    double residual;       // r . r
    double next_residual;  // the same after this iteration
    double curvature;      // p . Ap
    unsigned iterations;
    unsigned goes_on;
};

__device__ static unsigned element() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Every thread of the warp calls this.
__device__ static void add_to(double *total, double value) {
    for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(~0u, value, step);
    if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}

extern "C" __global__ void apply(const double *p, double *ap, State *state, unsigned side) {
    unsigned i = element(), x = i % side, y = i / side;
    double product = 0;
    if (y < side) {
        double around = (x > 0 ? p[i - 1] : 0) + (x + 1 < side ? p[i + 1] : 0) +
                        (y > 0 ? p[i - side] : 0) + (y + 1 < side ? p[i + side] : 0);
        ap[i] = 4 * p[i] - around;
        product = p[i] * ap[i];
    }
    add_to(&state->curvature, product);
}

extern "C" __global__ void descend(const double *p, const double *ap, double *u, double *r, State *state, unsigned n) {
    unsigned i = element();
    double step = state->residual / state->curvature, square = 0;
    if (i < n) {
        u[i] += step * p[i];
        r[i] -= step * ap[i];
        square = r[i] * r[i];
    }
    add_to(&state->next_residual, square);
}

extern "C" __global__ void turn(const double *r, double *p, const State *state, unsigned n) {
    unsigned i = element();
    if (i < n) p[i] = r[i] + state->next_residual / state->residual * p[i];
}

extern "C" __global__ void conclude(State *state, double goal, unsigned most_iterations) {
    unsigned iterations = state->iterations + 1;
    bool goes_on = state->next_residual > goal && iterations < most_iterations;
    *state = State{state->next_residual, 0, 0, iterations, goes_on};
}

extern "C" __global__ void steer(cudaGraphConditionalHandle condition, const State *state) {
    cudaGraphSetConditional(condition, state->goes_on);
}
