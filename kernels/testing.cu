// Kernels that tests steer, stall and crash the device with.

__device__ static unsigned long long nanoseconds() {
    unsigned long long now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

extern "C" __global__ void spin(unsigned microseconds) {
    for (auto start = nanoseconds(); nanoseconds() - start < microseconds * 1000ull;) __nanosleep(100000);
}

// Stalls its stream until the host sets flags[0]. If that takes too long, it sets flags[1] and ends.
extern "C" __global__ void gate(volatile unsigned *flags, unsigned most_seconds) {
    for (auto start = nanoseconds(); flags[0] == 0; __nanosleep(500000)) {
        if (nanoseconds() - start > most_seconds * 1000000000ull) {
            flags[1] = 1;
            return;
        }
    }
}

// The order of two of these on one buffer shows in the result.
extern "C" __global__ void mix(unsigned *out, const unsigned *in, unsigned k, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = out[i] * 3 + in[i] + k;
}

// The order of two of these does not show, but an overlap loses an update.
extern "C" __global__ void bump(volatile unsigned *out, unsigned k, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) {
        unsigned old = out[i];
        __nanosleep(1000);
        const_cast<unsigned *>(out)[i] = old + k;
    }
}

extern "C" __global__ void store(unsigned *address, unsigned value) { *address = value; }

extern "C" __global__ void is_null(const void *pointer, unsigned *out) { *out = pointer == nullptr; }

extern "C" __global__ void stop() { __trap(); }

// Writes each thread's position in the grid.
extern "C" __global__ void positions(unsigned *out) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    unsigned i = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[i] = i;
}

struct alignas(16) Aligned16 { unsigned v[4]; };
struct alignas(64) Aligned64 { unsigned v[16]; };
struct Padded { unsigned char tag; double value; };
struct Span { const unsigned *start; unsigned long long len; };

extern "C" __global__ void by_value(unsigned char a, Aligned16 b, Aligned64 c, Padded d, unsigned *out) {
    const unsigned all[] = {a, b.v[0], b.v[3], c.v[0], c.v[15], d.tag, (unsigned)d.value};
    for (int i = 0; i < 7; i++) out[i] = all[i];
}

extern "C" __global__ void sum_span(Span span, unsigned *out) {
    *out = 0;
    for (unsigned long long i = 0; i < span.len; i++) *out += span.start[i];
}

// Passes a value through the last word of its dynamic shared memory.
extern "C" __global__ void through_shared(unsigned *out, unsigned words) {
    extern __shared__ unsigned scratch[];
    if (threadIdx.x == 0) scratch[words - 1] = words;
    __syncthreads();
    if (threadIdx.x == 1) *out = scratch[words - 1];
}

extern "C" __global__ void __launch_bounds__(64) narrow() {}
