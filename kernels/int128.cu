// Arithmetic on 128-bit integers, which nvcc compiles into chains of carries.
// Each thread reads two numbers, and writes their quotient, remainder, product, sum and difference.

template <typename Integer> __device__ void arithmetic(const Integer *in, Integer *out) {
    unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    Integer a = in[2 * thread], b = in[2 * thread + 1];
    out += 5 * thread;
    out[0] = a / b;
    out[1] = a % b;
    // Signed overflow is undefined, and unsigned arithmetic gives the same bits.
    out[2] = (unsigned __int128)a * b;
    out[3] = (unsigned __int128)a + b;
    out[4] = (unsigned __int128)a - b;
}

extern "C" __global__ void signed_128(const __int128 *in, __int128 *out) { arithmetic(in, out); }
extern "C" __global__ void unsigned_128(const unsigned __int128 *in, unsigned __int128 *out) { arithmetic(in, out); }
