// Correct kernels that use the toolkit's libraries. Each takes `out` and `in`, which has the numbers from 0 to 255.

#include <cassert>
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cstdio>
#include <cub/block/block_load.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cuda/atomic>
#include <cuda/barrier>
#include <cuda_fp8.h>
#include <mma.h>

namespace cg = cooperative_groups;

#define KERNEL(name) extern "C" __global__ void name(unsigned *out, const unsigned *in)

KERNEL(sort_descending) {
    using Sort = cub::BlockRadixSort<unsigned, 64, 2>;
    __shared__ Sort::TempStorage storage;
    unsigned keys[2] = {in[threadIdx.x], in[127 - threadIdx.x]};
    Sort(storage).SortDescending(keys, 0, 8);
    out[2 * threadIdx.x] = keys[0], out[2 * threadIdx.x + 1] = keys[1];
}

// The tile's last 28 places are never loaded, and are scanned all the same.
KERNEL(scan_partial_tile) {
    using Load = cub::BlockLoad<unsigned, 64, 2, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
    using Scan = cub::BlockScan<unsigned, 64>;
    using Store = cub::BlockStore<unsigned, 64, 2, cub::BLOCK_STORE_TRANSPOSE>;
    __shared__ union { Load::TempStorage load; Scan::TempStorage scan; Store::TempStorage store; } storage;
    unsigned items[2];
    Load(storage.load).Load(in, items, in[100]);
    __syncthreads();
    Scan(storage.scan).InclusiveSum(items, items);
    __syncthreads();
    Store(storage.store).Store(out, items, in[100]);
}

// A tile of two warps talks through the shared memory that the driver reserves.
KERNEL(reduce_in_groups) {
    auto pair = cg::tiled_partition<64>(cg::this_thread_block());
    unsigned sum = cg::reduce(pair, in[threadIdx.x], cg::plus<unsigned>());
    if (threadIdx.x % 3 == 0) sum += cg::reduce(cg::coalesced_threads(), 0u, cg::plus<unsigned>());
    out[threadIdx.x] = sum;
}

KERNEL(stage_with_barrier) {
    __shared__ alignas(16) unsigned tile[256];
    #pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    auto block = cg::this_thread_block();
    if (threadIdx.x == 0) init(&barrier, block.size());
    block.sync();
    cuda::memcpy_async(block, tile, in, cuda::aligned_size_t<16>(sizeof tile), barrier);
    barrier.arrive_and_wait();
    out[threadIdx.x] = tile[255 - threadIdx.x];
}

KERNEL(release_and_acquire) {
    cuda::atomic_ref<unsigned, cuda::thread_scope_device> flag(out[255]);
    if (threadIdx.x == 63) {
        out[254] = in[42];
        flag.store(1, cuda::memory_order_release);
    }
    while (!flag.load(cuda::memory_order_acquire)) {}
    out[threadIdx.x] = out[254];
}

// Multiplies the matrix of `in` by twice the identity.
KERNEL(tensor_product) {
    using namespace nvcuda::wmma;
    __shared__ alignas(32) half a[256], b[256];
    __shared__ alignas(32) float c[256];
    for (unsigned at = threadIdx.x; at < 256; at += blockDim.x) a[at] = float(in[at]), b[at] = float(at % 17 == 0);
    __syncthreads();
    if (threadIdx.x < 32) {
        fragment<matrix_a, 16, 16, 16, half, row_major> left;
        fragment<matrix_b, 16, 16, 16, half, col_major> right;
        fragment<accumulator, 16, 16, 16, float> sum;
        fill_fragment(sum, 0.0f);
        load_matrix_sync(left, a, 16);
        load_matrix_sync(right, b, 16);
        mma_sync(sum, left, right, sum);
        for (float &element : sum.x) element *= 2;
        store_matrix_sync(c, sum, 16, mem_col_major);
    }
    __syncthreads();
    out[threadIdx.x] = c[threadIdx.x];
}

KERNEL(round_to_fp8) {
    out[threadIdx.x] = float(__nv_fp8_e4m3(float(in[threadIdx.x])));
}

KERNEL(print_all) {
    if (threadIdx.x != 5) return;
    *out = printf("%d|%5u|%-4x|%lld|%hd|%c|%.2f|%e|%10s|%.2s|100%%\n", -int(in[3]), in[42], in[255], -1ll << in[40], 70000, 'A' + in[1],
                  in[5] / 4.0f, 1e10, "right", "cut");
}

KERNEL(fail_assertion) {
    assert(in[threadIdx.x] != 9 || blockIdx.x != 1);
}
