extern "C" __global__ void change_words(unsigned *words, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) words[i] = 3 * words[i] + i;
}

extern "C" __global__ void change_texels(cudaSurfaceObject_t image, unsigned width, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, x = 4 * (i % width), y = i / width;
    if (i < n) surf2Dwrite(3 * surf2Dread<unsigned>(image, x, y) + i, image, x, y);
}
