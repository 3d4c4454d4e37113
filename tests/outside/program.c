// An ordinary program on the driver API: program KERNELS.ptx. It runs on a GPU, and on the emulator as libcuda.so.1.

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(call, wanted)                                                     \
    do {                                                                         \
        CUresult status = call;                                                  \
        if (status != wanted) {                                                  \
            fprintf(stderr, "line %d: %s gave %d\n", __LINE__, #call, status);   \
            exit(1);                                                             \
        }                                                                        \
    } while (0)
#define CHECK(call) EXPECT(call, CUDA_SUCCESS)
#define HOLDS(condition) CHECK((condition) ? CUDA_SUCCESS : CUDA_ERROR_ASSERT)

enum { COUNT = 1000 };

static void look_up_functions(void) {
    void *address;
    CUdriverProcAddressQueryResult found;
    CUresult (*get_version)(int *);
    int version;
    CHECK(cuGetProcAddress("cuDriverGetVersion", (void **)&get_version, 12000, 0, &found));
    CHECK(get_version(&version));
    EXPECT(cuGetProcAddress("cuInit", &address, version + 10, 0, &found), CUDA_ERROR_INVALID_VALUE);
    CHECK(cuGetProcAddress("cuNothing", &address, 12000, 0, &found));
    HOLDS(!address && found == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
    CHECK(cuGetProcAddress("cuKernelGetParamInfo", &address, 12000, 0, &found));
    HOLDS(!address && found == CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT);
}

int main(int count, char **words) {
    HOLDS(count == 2);
    look_up_functions();
    CUdevice device;
    CUcontext context;
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuCtxCreate(&context, NULL, 0, device));

    CUmodule module;
    CUfunction add;
    EXPECT(cuModuleLoad(&module, "no such file"), CUDA_ERROR_FILE_NOT_FOUND);
    EXPECT(cuModuleLoadData(&module, ".version 8.0\n.target sm_75\n.address_size 64\nnonsense"), CUDA_ERROR_INVALID_PTX);
    CHECK(cuModuleLoad(&module, words[1]));
    EXPECT(cuModuleGetFunction(&add, module, "subtract"), CUDA_ERROR_NOT_FOUND);
    CHECK(cuModuleGetFunction(&add, module, "add"));

    CUresult (*allocate)(CUdeviceptr *, size_t);
    struct { CUdeviceptr a, b, sum; unsigned count; } args = {.count = COUNT};
    float values[COUNT];
    for (int index = 0; index < COUNT; index++) values[index] = index;
    CHECK(cuGetProcAddress("cuMemAlloc", (void **)&allocate, 12000, 0, NULL));
    CHECK(allocate(&args.a, sizeof values));
    CHECK(cuMemAlloc(&args.b, sizeof values));
    CHECK(cuMemcpyHtoD(args.a, values, sizeof values));
    CHECK(cuMemsetD32(args.b, 0, COUNT));
    args.sum = args.b;

    // b += a, twice directly and twice from a graph.
    CUstream stream;
    CUevent start, end;
    CHECK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
    CHECK(cuEventCreate(&start, CU_EVENT_DEFAULT));
    CHECK(cuEventCreate(&end, CU_EVENT_DEFAULT));
    CHECK(cuEventRecord(start, 0));
    size_t size = 3 * sizeof args.a + sizeof args.count;
    void *pointers[] = {&args.a, &args.b, &args.sum, &args.count};
    void *extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &args, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
    CHECK(cuLaunchKernel(add, 4, 1, 1, 256, 1, 1, 0, 0, pointers, NULL));
    CHECK(cuLaunchKernel(add, 4, 1, 1, 256, 1, 1, 0, stream, NULL, extra));

    CUgraph graph;
    CUgraphExec execs[2];
    CUDA_GRAPH_INSTANTIATE_PARAMS options = {.flags = CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD, .hUploadStream = stream};
    CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    CHECK(cuLaunchKernel(add, 4, 1, 1, 256, 1, 1, 0, stream, pointers, NULL));
    CHECK(cuStreamEndCapture(stream, &graph));
    EXPECT(cuGraphInstantiate(&execs[0], graph, CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD), CUDA_ERROR_INVALID_VALUE);
    CHECK(cuGraphInstantiate(&execs[0], graph, CUDA_GRAPH_INSTANTIATE_FLAG_DEVICE_LAUNCH));
    CHECK(cuGraphInstantiateWithParams(&execs[1], graph, &options));
    for (int index = 0; index < 2; index++) CHECK(cuGraphLaunch(execs[index], stream));

    float milliseconds;
    CHECK(cuEventRecord(end, 0));
    CHECK(cuCtxSynchronize());
    CHECK(cuEventElapsedTime(&milliseconds, start, end));
    CHECK(cuMemcpyDtoH(values, args.sum, sizeof values));
    for (int index = 0; index < COUNT; index++) HOLDS(values[index] == 4 * index);

    for (int index = 0; index < 2; index++) CHECK(cuGraphExecDestroy(execs[index]));
    CHECK(cuGraphDestroy(graph));
    CHECK(cuMemFree(args.a));
    CHECK(cuMemFree(args.b));
    CHECK(cuModuleUnload(module));
    CHECK(cuCtxDestroy(context));
    printf("%d sums are right\n", COUNT);
}
