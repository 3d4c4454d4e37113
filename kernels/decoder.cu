// A small transformer in wrapping integer arithmetic. Each block works on one row of a batch.

constexpr unsigned PAGE_TOKENS = 8, MOST_PAGES = 25;

// One sequence's part in a step. A row that only pads the batch has no pages.
struct Row {
    unsigned sequence, position;
    unsigned *pages[MOST_PAGES];
};

__device__ unsigned scramble(unsigned x) {
    return (x ^ x >> 15) * 0x2c1b3c6du;
}

// A token's key in one layer, which its value follows.
__device__ unsigned *cached(const Row &row, unsigned layer, unsigned position, unsigned width) {
    return row.pages[position / PAGE_TOKENS] + (layer * PAGE_TOKENS + position % PAGE_TOKENS) * 2 * width;
}

// These have a thread for each number that they write.

extern "C" __global__ void embed(const Row *rows, const unsigned *latest, const unsigned *table, unsigned *hidden) {
    const Row &row = rows[blockIdx.x];
    unsigned token = row.pages[0] ? latest[row.sequence] : 0;
    hidden[blockIdx.x * blockDim.x + threadIdx.x] = table[token * blockDim.x + threadIdx.x] + row.position;
}

// `residual` may be null, or the same as `out`.
extern "C" __global__ void project(const unsigned *weights, const unsigned *in, unsigned width,
                                   const unsigned *residual, unsigned *out) {
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
    for (unsigned i = 0; i < width; i++) sum += weights[i * blockDim.x + threadIdx.x] * in[blockIdx.x * width + i];
    out[at] = scramble(sum) + (residual ? residual[at] : 0);
}

// Adds this token's key and value to the cache, and attends to all of them.
extern "C" __global__ void attend(const Row *rows, const unsigned *qkv, unsigned layer, unsigned *out) {
    __shared__ unsigned scores[PAGE_TOKENS * MOST_PAGES];
    const Row &row = rows[blockIdx.x];
    unsigned width = blockDim.x, j = threadIdx.x, sum = 0;
    const unsigned *query = qkv + blockIdx.x * 3 * width;
    if (row.pages[0]) {
        unsigned *newest = cached(row, layer, row.position, width);
        newest[j] = query[width + j];
        newest[width + j] = query[2 * width + j];
        __syncthreads();
        for (unsigned t = j; t <= row.position; t += width) {
            const unsigned *key = cached(row, layer, t, width);
            unsigned dot = 0;
            for (unsigned i = 0; i < width; i++) dot += query[i] * key[i];
            scores[t] = scramble(dot);
        }
        __syncthreads();
        for (unsigned t = 0; t <= row.position; t++) sum += scores[t] * cached(row, layer, t, width)[width + j];
    }
    out[blockIdx.x * width + j] = sum;
}

// One thread for each row picks the first of the largest logits.
extern "C" __global__ void sample(const Row *rows, const unsigned *logits, unsigned vocabulary,
                                  unsigned *latest, unsigned *tokens) {
    const Row &row = rows[blockIdx.x];
    const unsigned *own = logits + blockIdx.x * vocabulary;
    unsigned best = 0, largest = 0;
    for (unsigned token = 0; token < vocabulary; token++) {
        if (own[token] > largest) best = token, largest = own[token];
    }
    if (row.pages[0]) latest[row.sequence] = tokens[row.sequence] = best;
}
