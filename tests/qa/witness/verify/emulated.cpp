// kernel.cu for a CPU: blocks run one after another, with one thread each.
#define __device__
#define __global__
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct { unsigned x; } threadIdx{0}, blockDim{1}, blockIdx, gridDim;
using word = unsigned long long;

void __syncthreads() {}
void __threadfence() {}
void __threadfence_system() {}
word atomicExch(word* place, word value) { word old = *place; *place = value; return old; }
word atomicAdd(word* place, word value) { return atomicExch(place, *place + value); }
word atomicMax(word* place, word value) { return atomicExch(place, *place > value ? *place : value); }

#include "kernel.cu"

#define LAUNCHER(kernel, Argument)                                              \
    extern "C" int launch_##kernel(unsigned blocks, const Argument* argument) { \
        gridDim.x = blocks;                                                     \
        for (blockIdx.x = blocks; blockIdx.x--;) kernel(*argument);             \
        return sizeof(Argument);                                                \
    }

LAUNCHER(attn_qa_scan, Scan)
LAUNCHER(attn_qa_arm, Arming)
LAUNCHER(attn_qa_sum, Summing)
