// Each kind of name and type that generated bindings handle.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

struct Padded {
    char tag;
    double value;
    const float *table;
    short grid[3][2];
};

struct Counted {
    int count;
};

struct Derived : Counted {
    bool is_on;
};

union Either {
    int whole;
    float real;
};

struct Bits {
    unsigned low : 3, high : 5;
};

#pragma pack(push, 1)
struct Packed {
    char first;
    int second;
};
#pragma pack(pop)

struct Link {
    Link *next;
    int value;
};

enum class Mode : unsigned char { Off, Twice = 7 };
enum Sign { Negative = -1, Positive = 1 };

extern "C" __global__ void structs(Padded padded, Derived derived, Either either, Bits bits, Packed packed, Mode mode, Sign sign,
                                   const Link *link, double *out) {
    double values[] = {double(padded.tag), padded.value, padded.table[1], double(padded.grid[2][1]), double(derived.count),
                       double(derived.is_on), either.real, double(bits.high), double(packed.second), double(mode),
                       double(sign), double(link->next->value)};
    for (int i = 0; i < 12; i++) out[i] = values[i];
}

namespace shapes {

// Neither its layout nor a parameter shows its alignment.
struct alignas(32) Row {
    float cells[8];
};

template <class T, int N> __global__ void scale(T *x) { x[threadIdx.x] *= N; }
template __global__ void scale<float, 2>(float *);
template __global__ void scale<float, 3>(float *);
template __global__ void scale<unsigned, 2>(unsigned *);

__global__ void first_cell(const Row *rows, float2 *out) { *out = {rows[0].cells[0], rows[1].cells[0]}; }

}  // namespace shapes

__global__ void fill(int *x, int value) { *x = value; }
__global__ void fill(double *x, double value) { *x = value; }

#define PICK(type, name) \
    extern "C" __global__ void pick_##name(const type *in, type other, bool wants_other, type *out) { *out = wants_other ? other : *in; }
PICK(__half, f16)
PICK(__nv_bfloat16, bf16)

// These names mean something else in Rust or in the bindings.
extern "C" __global__ void match(int type, int self, int stream, int, int *config) { *config = 100 * type + 10 * self + stream; }
extern "C" __global__ void load(const void *from, void *to, size_t bytes) { memcpy(to, from, bytes); }

extern "C" __global__ void add_bias(const float *bias, float *x) { *x += bias ? *bias : 1.0f; }

extern "C" __global__ void many(int a, int b, int c, int d, int e, int f, int g, int h, int i, int j, int k, int l, int m, int n, int o, int p,
                                int q, int r, int s, int t, int u, int v, int w, int x, int *out) {
    *out = a + 100 * x;
}
