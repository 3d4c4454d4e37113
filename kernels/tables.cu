// A kernel that reaches its buffers through a struct and a table, for the examples.

template <class T> struct Span { T *start; unsigned long long len; };

struct Row {
    Span<const unsigned short> values;
    const unsigned *bias;  // may be null
};

struct Job {
    Span<const Row> rows;
    unsigned *sums;
};

extern "C" __global__ void sum_rows(Job job) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= job.rows.len) return;
    Row row = job.rows.start[i];
    unsigned sum = row.bias ? *row.bias : 0;
    for (unsigned long long k = 0; k < row.values.len; k++) sum += row.values.start[k];
    job.sums[i] = sum;
}
