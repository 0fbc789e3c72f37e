// Searches a call's answers for NaN and infinity. Only if it finds one does it read the inputs, and tell the host.
// It knows no dtype: a float's magnitude is its bits without the sign, and from `limit` on it is not finite.
// plan.py, scanner.py and snapshot.py pack these structs, whose fields are all 8 bytes wide.

typedef long long i64;
typedef unsigned long long u64;

constexpr int MOST_OPERANDS = 14, MOST_ADDRESSES = 26, MOST_SPANS = 24, INCIDENTS = 1024, LOADS = 4;
enum Rule { FINITE, ANY_INFINITY, NEGATIVE_INFINITY };  // what an operand may hold

struct alignas(16) Words { u64 word[2]; };

struct Integers { i64 address, offset, width, stride, column_stride; };  // An address of -1: not given.

// Which rows belong to a sequence. See Source in reading/layout.py.
struct Side {
    i64 sequences, unit, pages_in_a_sequence;
    Integers starts, lengths, sums, pages;
};

// A tensor of (slots, rows, heads, dim), or with the middle two exchanged if that is their order in memory.
struct Operand {
    i64 offset, width, limit, rule, side, heads_first, is_dense, is_vector;
    i64 size[4], stride[4];
};

struct Slot { u64 finished_blocks, first_fault, began, runs; char* staging; };

struct Board {  // in the GPU's memory
    u64 finished, nanoseconds, incidents;
    Slot slots[1];
};

struct Incident { u64 number, slot, run, fault, peaks[MOST_OPERANDS]; };

struct Mailbox {  // in the host's memory
    u64 has_mail;
    Incident incidents[INCIDENTS];
};

struct Call {
    i64 answers, operands;  // The answers come first.
    Side sides[3];
    Operand operand[MOST_OPERANDS];
    Board* board;
    Mailbox* mailbox;
    u64 slot;
    const char* address[MOST_ADDRESSES];
};

struct Span { const Words* memory; i64 vectors, staged_at; };  // Below 0, only its checksum is taken.
struct Spans { i64 count; Span span[MOST_SPANS]; };
struct Scan { Spans spans; Call call; };
struct Arming { Board* board; u64 slot; char* staging; };
struct Summing { Spans spans; u64* sums; };

struct Place { u64 slot, row, head, offset; };

__device__ inline i64 at(const Call& call, const Integers& x, i64 index, i64 column = 0) {
    const char* memory = call.address[x.address] + x.offset + (index * x.stride + column * x.column_stride) * x.width;
    return x.width == 4 ? *(const int*)memory : *(const i64*)memory;
}

__device__ inline i64 length_of(const Call& call, const Side& side, i64 sequence) {
    if (side.lengths.address >= 0) return at(call, side.lengths, sequence);
    if (side.sums.address >= 0) return at(call, side.sums, sequence + 1) - at(call, side.sums, sequence);
    return 1LL << 60;
}

__device__ inline bool is_used(const Call& call, const Side& side, i64 slot, i64 row) {
    if (side.pages.address >= 0) return true;  // Only used pages are searched.
    if (side.starts.address < 0) return slot < side.sequences && row < length_of(call, side, slot);
#pragma unroll 1
    for (i64 sequence = 0; sequence < side.sequences; ++sequence) {
        i64 start = at(call, side.starts, sequence);
        if (row * side.unit >= start && (row - length_of(call, side, sequence)) * side.unit < start) return true;
    }
    return false;
}

__device__ inline u64 divide(u64& number, u64 divisor) {  // Returns the remainder.
    u64 quotient = (number | divisor) >> 32 ? number / divisor : (unsigned)number / (unsigned)divisor;
    u64 remainder = number - quotient * divisor;
    number = quotient;
    return remainder;
}

// Of the item with this index, where a row has `items` of `elements` each. The offset is in bytes.
__device__ __noinline__ Place place_of(const Operand& x, u64 index, u64 items, u64 elements) {
    u64 item = divide(index, items), inner = divide(index, x.size[2]), outer = divide(index, x.size[1]);
    u64 offset = index * x.stride[0] + outer * x.stride[1] + inner * x.stride[2] + item * elements * x.stride[3];
    return {index, x.heads_first ? inner : outer, x.heads_first ? outer : inner, offset * x.width};
}

// The elements in one item: those of 16 bytes, if they can be loaded at once and lie in one row.
__device__ inline u64 elements_of(const Call& call, int which) {
    const Operand& x = call.operand[which];
    return x.is_vector && (u64)(call.address[which] + x.offset) % 16 == 0 ? 16 / (unsigned)x.width : 1;
}

__device__ inline u64 lowest_bit_of_each_lane(i64 width) {
    return width == 8 ? 1 : width == 4 ? 0x0000000100000001ULL : width == 2 ? 0x0001000100010001ULL : 0x0101010101010101ULL;
}

// In all lanes at once: a magnitude above the peak carries into the place of its sign.
__device__ inline bool exceeds(const Words words, u64 signs, u64 carry) {
    return (((words.word[0] & ~signs) + carry) | ((words.word[1] & ~signs) + carry)) & signs;
}

// The largest magnitude above `peak` among some items of used rows. It stops at one that is not finite, and
// gives that row's number, doubled, and plus one for a NaN.
__device__ __noinline__ u64 search(const Call& call, int which, u64 begin, u64 end, u64 step, i64 rows, u64 peak,
                                   u64& fault, volatile int& stop) {
    const Operand& x = call.operand[which];
    const char* memory = call.address[which] + x.offset;
    const u64 elements = elements_of(call, which), items = (unsigned)x.size[3] / (unsigned)elements;
    const bool is_vector = elements > 1, is_flat = is_vector && x.is_dense;
    const int bits = 8 * x.width;
    const u64 sign = 1ULL << (bits - 1), lane = sign | (sign - 1), ones = lowest_bit_of_each_lane(x.width);
    for (u64 first = begin; first < end && !stop; first += LOADS * step) {
        Words loaded[LOADS];
#pragma unroll
        for (int load = 0; load < LOADS; ++load) {
            u64 index = first + load * step;
            loaded[load] = {{0, 0}};
            if (index >= end) continue;
            const char* item = memory + (is_flat ? index * 16 : place_of(x, index, items, elements).offset);
            if (is_vector) loaded[load] = *(const Words*)item;
            else loaded[load].word[0] = bits == 16 ? *(const unsigned short*)item : bits == 32 ? *(const unsigned*)item
                                      : bits == 64 ? *(const u64*)item : *(const unsigned char*)item;
        }
#pragma unroll
        for (int load = 0; load < LOADS; ++load) {
            if (!exceeds(loaded[load], sign * ones, (sign - 1 - peak) * ones)) continue;
            const u64 low = loaded[load].word[0], high = loaded[load].word[1];
            Place place = place_of(x, first + load * step, items, elements);
            if ((i64)place.row >= rows || (x.side >= 0 && !is_used(call, call.sides[x.side], place.slot, place.row)))
                continue;
#pragma unroll 1
            for (int shift = 0; shift < 128; shift += bits) {
                const u64 value = (shift < 64 ? low >> shift : high >> (shift - 64)) & lane, magnitude = value & ~sign;
                const bool is_infinite = magnitude == (u64)x.limit;
                if (is_infinite && (x.rule == ANY_INFINITY || (x.rule == NEGATIVE_INFINITY && value & sign))) continue;
                if (magnitude > peak) peak = magnitude;
                if (peak < (u64)x.limit) continue;
                const u64 heads = x.size[x.heads_first ? 1 : 2], all_rows = x.size[x.heads_first ? 2 : 1];
                fault = ((place.slot * all_rows + place.row) * heads + place.head) * 2 + !is_infinite;
                return peak;
            }
        }
    }
    return peak;
}

__device__ inline u64 nanoseconds() {
    u64 time = 0;
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
#endif
    return time;
}

// By one block, which is slow and rare.
__device__ __noinline__ void report(const Call& call, u64 fault, u64 run) {
    __shared__ u64 peaks[MOST_OPERANDS];
    __shared__ int bad_input;
    if (threadIdx.x == 0) {
        bad_input = 0;
        for (int which = 0; which < MOST_OPERANDS; ++which) peaks[which] = 0;
    }
    __syncthreads();
    for (int which = call.answers; which < call.operands; ++which) {
        const Operand& x = call.operand[which];
        const Side& side = call.sides[x.side < 0 ? 0 : x.side];
        const bool is_paged = x.side >= 0 && side.pages.address >= 0;
        const i64 rows = x.size[x.heads_first ? 2 : 1];
        const u64 in_a_slot = x.size[1] * x.size[2] * x.size[3] / elements_of(call, which);
        u64 peak = 0, unused;
        if (!is_paged) peak = search(call, which, threadIdx.x, x.size[0] * in_a_slot, blockDim.x, rows, 0, unused, bad_input);
        for (i64 sequence = 0; is_paged && sequence < side.sequences; ++sequence) {
            i64 left = length_of(call, side, sequence);
            for (i64 column = 0; column < side.pages_in_a_sequence && left > 0; ++column, left -= rows) {
                i64 page = at(call, side.pages, sequence, column);
                if (page < 0 || page >= x.size[0] || peak >= (u64)x.limit) continue;
                const u64 first = page * in_a_slot;
                peak = search(call, which, first + threadIdx.x, first + in_a_slot, blockDim.x, left, peak, unused, bad_input);
            }
        }
        atomicMax(&peaks[which], peak);
        if (peak >= (u64)x.limit) bad_input = 1;
        __syncthreads();  // So the first input that is not finite is the one that is told of.
    }
    if (threadIdx.x != 0) return;
    const u64 number = atomicAdd(&call.board->incidents, 1ULL);
    volatile Incident& incident = call.mailbox->incidents[number % INCIDENTS];
    if (incident.number) return;  // The host has not read an earlier one, which matters more.
    incident.slot = call.slot, incident.run = run, incident.fault = fault;
    for (int which = 0; which < MOST_OPERANDS; ++which) incident.peaks[which] = peaks[which];
    __threadfence_system();
    incident.number = number + 1;
    __threadfence_system();
    *(volatile u64*)&call.mailbox->has_mail = 1;
    __threadfence_system();
}

// Whether this thread's share of an answer has a fault. Most answers are dense and finite, and take the first loop alone.
__device__ inline bool has_fault(const Call& call, int which, u64& fault, volatile int& never) {
    const Operand& x = call.operand[which];
    const Words* memory = (const Words*)(call.address[which] + x.offset);
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    const u64 count = x.size[0] * x.size[1] * x.size[2] * x.size[3], limit = x.limit, all_rows = 1LL << 60;
    const u64 elements = elements_of(call, which);
    if (!x.is_dense || (u64)memory % 16 || count * x.width % 16)
        return search(call, which, thread, count / elements, threads, all_rows, limit - 1, fault, never) >= limit;
    const u64 ones = lowest_bit_of_each_lane(x.width), sign = 1ULL << (8 * x.width - 1), vectors = count * x.width / 16;
    bool is_suspect = false;
#pragma unroll 1
    for (u64 first = thread; first < vectors; first += LOADS * threads) {
        Words loaded[LOADS];  // With no branch between them, all are in flight at once.
#pragma unroll
        for (int load = 0; load < LOADS; ++load) {
            const u64 index = first + load * threads;
            loaded[load] = memory[index < vectors ? index : first];
        }
#pragma unroll
        for (int load = 0; load < LOADS; ++load) is_suspect |= exceeds(loaded[load], sign * ones, (sign - limit) * ones);
    }
    if (!is_suspect) return false;
    const u64 items = 16 / x.width / elements;  // in each of those vectors
    for (u64 item = 0; item < items; ++item)
        if (search(call, which, thread * items + item, vectors * items, threads * items, all_rows, limit - 1, fault, never) >= limit)
            return true;
    return false;
}

__device__ inline void scan_answers(const Call& call) {
    __shared__ bool is_last;
    __shared__ int never;
    __shared__ u64 first_fault, run;
    Slot& slot = call.board->slots[call.slot];
    if (threadIdx.x == 0) never = 0;
    if (threadIdx.x == 0 && blockIdx.x == 0) slot.began = nanoseconds();
    __syncthreads();
    for (int which = 0; which < call.answers; ++which) {
        u64 fault = 0;
        if (has_fault(call, which, fault, never)) {
            atomicMax(&slot.first_fault, ~((u64)which << 56 | fault));  // Inverted, so that zero means none.
            __threadfence();
            break;
        }
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(&slot.finished_blocks, 1ULL) == gridDim.x - 1;
        if (is_last) {
            first_fault = atomicExch(&slot.first_fault, 0ULL);
            run = ++slot.runs;
            slot.finished_blocks = 0;
        }
    }
    __syncthreads();
    if (!is_last) return;
    if (first_fault) report(call, ~first_fault, run);
    if (threadIdx.x != 0) return;
    atomicAdd(&call.board->nanoseconds, nanoseconds() - *(volatile u64*)&slot.began);
    atomicAdd(&call.board->finished, 1ULL);
}

// Copies each span, or adds up its words, each weighted by its place.
__device__ inline void keep(const Spans& spans, char* staging, u64* sums) {
    const u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    for (int which = 0; which < spans.count; ++which) {
        const Span& span = spans.span[which];
        if (span.staged_at >= 0 && !staging) continue;
        u64 sum = 0;
        for (u64 index = thread; index < (u64)span.vectors; index += threads) {
            const Words words = span.memory[index];
            if (span.staged_at >= 0) ((Words*)(staging + span.staged_at))[index] = words;
            sum += (words.word[0] ^ words.word[0] >> 29) * (4 * index + 1) + (words.word[1] ^ words.word[1] >> 29) * (4 * index + 3);
        }
        if (span.staged_at < 0) atomicAdd(&sums[which], sum);
    }
}

// A node of a CUDA graph has spans. When the host has armed its slot, it also takes a snapshot of those.
extern "C" __global__ void __launch_bounds__(512, 2) attn_qa_scan(const __grid_constant__ Scan scan) {
    if (char* staging = scan.spans.count ? scan.call.board->slots[scan.call.slot].staging : nullptr) {
        keep(scan.spans, staging, (u64*)staging);
        ((u64*)staging)[MOST_SPANS] = 1;  // It was taken.
    }
    scan_answers(scan.call);
}

extern "C" __global__ void attn_qa_arm(const __grid_constant__ Arming arming) {
    arming.board->slots[arming.slot].staging = arming.staging;
}

extern "C" __global__ void __launch_bounds__(512) attn_qa_sum(const __grid_constant__ Summing summing) {
    keep(summing.spans, nullptr, summing.sums);
}
