// Checked in as PTX, cubins and fatbins, for the tests of loading.

struct alignas(16) Quad { int v[4]; };
struct Triple { char v[3]; };

extern "C" __global__ void add_one(unsigned *x, unsigned n) {
    if (threadIdx.x < n) x[threadIdx.x] += 1;
}

extern "C" __global__ void seven(char a, double b, short c, Quad d, Triple e, float *out, bool f) {
    const float all[] = {(float)a, (float)b, (float)c, (float)d.v[3], (float)e.v[2], (float)f};
    for (int i = 0; i < 6; i++) out[i] = all[i];
}

__global__ void mangled(int *out) { *out = 1; }
