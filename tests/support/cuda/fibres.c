// Runs a CUDA grid on one x86-64 thread, a block at a time, with a fibre for each of the block's threads.
//
// It gives a kernel the least that PTX promises. A fibre runs until its next barrier, a cp.async lands only at the
// wait that covers it, and shared memory starts as NaNs. Every access is checked, and the first fault ends the launch.
// The threads of a warp meet at each ldmatrix and mma. It needs no C library, so it builds in a moment.

typedef unsigned long word;
enum { MAX_THREADS = 1024, STACK_BYTES = 64 << 10, MAX_COPIES = 256, SHARED_BYTES = 48 << 10, SEVERAL = -1, WARP = 32 };

typedef struct { char *start, *end; } Range;
typedef struct { void (*entry)(char **); char *shared; word shared_bytes, parameters; } Kernel;
typedef struct { int *to, *from, bytes, filled, group; } Copy;
// A thread's part in an instruction of its whole warp: the operands, and then the results.
typedef union { unsigned short halves[20]; float floats[10]; unsigned short *row; } Registers;
typedef struct Fibre {
    void *stack, *barrier;
    void (*collective)(struct Fibre *warp);  // Set while it waits for its warp, and not for the block.
    Registers *registers;
    int committed, pending;
    Copy copies[MAX_COPIES];
} Fibre;
// The last uses of four bytes of shared memory. A phase is the time from one barrier to the next.
typedef struct { word read_in, written_in; int reader, writer, awaited; } Use;

static _Alignas(16) char stacks[MAX_THREADS][STACK_BYTES];
static Fibre fibres[MAX_THREADS];
static Use uses[SHARED_BYTES / 4];
static Kernel *kernel;
static char **arguments;
static Range *ranges;
static void *scheduler;
static const char *fault;
static int block, thread;
static word phase;

__attribute__((naked, noinline)) static void swap(void **save, void *resume) {
    __asm__("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15; mov %rsp, (%rdi); mov %rsi, %rsp;"
            "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

static void yield(void *barrier) {
    fibres[thread].barrier = barrier;
    swap(&fibres[thread].stack, scheduler);
}

static void require(int condition, const char *otherwise) {
    if (!condition) {
        fault = otherwise;
        yield(0);
    }
}

static void begin(void) {
    kernel->entry(arguments);
    yield(0);
}

static Use *use_of(void *address) { return &uses[((char *)address - kernel->shared) / 4]; }

void check_global(char *address, int bytes, int alignment, int writes) {
    require((word)address % alignment == 0, "misaligned access to global memory");
    for (word number = 0; number < kernel->parameters; number++)
        if (ranges[number].start <= address && address + bytes <= ranges[number].end) return;
    require(0, writes ? "write outside every operand" : "read outside every operand");
}

void check_shared(char *address, int bytes, int alignment, int writes) {
    require((word)address % alignment == 0, "misaligned access to shared memory");
    require(kernel->shared <= address && address + bytes <= kernel->shared + kernel->shared_bytes,
            "access outside shared memory");
    for (Use *use = use_of(address); use <= use_of(address + bytes - 1); use++) {
        if (writes) {
            require(use->read_in != phase || use->reader == thread, "race: no barrier between a read and a write");
            use->writer = thread;
            use->written_in = phase;
        } else {
            require(!use->awaited, "read of a cp.async that has not been waited for");
            require(use->written_in != phase || use->writer == thread, "race: no barrier between a write and a read");
            use->reader = use->read_in == phase && use->reader != thread ? SEVERAL : thread;
            use->read_in = phase;
        }
    }
}

int nvvm_read_ptx_sreg_tid_x(void) { return thread; }
int nvvm_read_ptx_sreg_ctaid_x(void) { return block; }
void nvvm_barrier_cta_sync_aligned_all(int number) { yield(__builtin_return_address(0)); }

static void start_copy(int *to, int *from, int bytes, int filled) {
    Fibre *fibre = &fibres[thread];
    require(0 <= filled && filled <= bytes && filled % 4 == 0, "cp.async with a wrong source size");
    require(fibre->pending < MAX_COPIES, "too many cp.async in flight");
    require((word)from % bytes == 0, "misaligned source of a cp.async");
    if (filled) check_global((char *)from, filled, bytes, 0);
    check_shared((char *)to, bytes, bytes, 1);
    for (int at = 0; at < bytes / 4; at++) use_of(to + at)->awaited++;
    fibre->copies[fibre->pending++] = (Copy){to, from, bytes, filled, fibre->committed};
}

void nvvm_cp_async_ca_shared_global_4_s(int *to, int *from, int filled) { start_copy(to, from, 4, filled); }
void nvvm_cp_async_ca_shared_global_8_s(int *to, int *from, int filled) { start_copy(to, from, 8, filled); }
void nvvm_cp_async_ca_shared_global_16_s(int *to, int *from, int filled) { start_copy(to, from, 16, filled); }
void nvvm_cp_async_commit_group(void) { fibres[thread].committed++; }

// Lands all but the latest `left` committed groups. Copies that were never committed stay in flight.
void nvvm_cp_async_wait_group(int left) {
    Fibre *fibre = &fibres[thread];
    int kept = 0;
    for (Copy *copy = fibre->copies; copy < fibre->copies + fibre->pending; copy++) {
        if (copy->group >= fibre->committed - left) {
            fibre->copies[kept++] = *copy;
            continue;
        }
        check_shared((char *)copy->to, copy->bytes, copy->bytes, 1);
        for (int at = 0; at < copy->bytes / 4; at++) {
            copy->to[at] = at * 4 < copy->filled ? copy->from[at] : 0;
            use_of(copy->to + at)->awaited--;
        }
    }
    fibre->pending = kept;
}

typedef union { unsigned bits; float value; } Single;

static float from_bfloat(unsigned bits) { return (Single){bits << 16}.value; }

static float from_half(unsigned bits) {
    unsigned sign = (bits & 0x8000) << 16, size = (bits & 0x7fff) << 13;
    if (size >= 0x7c00 << 13) return (Single){sign | size | 0x7f800000}.value;
    return (Single){sign | size}.value * 0x1p112f;
}

// What LLVM calls to round to bfloat16. The result is in the low bits of a float's register.
float __truncsfbf2(float value) {
    unsigned bits = (Single){.value = value}.bits;
    return (Single){value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16}.value;
}

// ldmatrix.x4: threads 8m to 8m + 7 give the rows of matrix m, and each four neighbours receive one row of each.
static void load_matrices(Fibre *warp, int transposed) {
    unsigned short *rows[WARP];
    for (int lane = 0; lane < WARP; lane++) rows[lane] = warp[lane].registers->row;
    for (int lane = 0; lane < WARP; lane++)
        for (int i = 0; i < 8; i++) {
            int row = lane >> 2, column = lane % 4 * 2 + (i & 1);
            unsigned short **matrix = rows + i / 2 * 8;
            warp[lane].registers->halves[i] = transposed ? matrix[column][row] : matrix[row][column];
        }
}

// mma.m16n8k8 and mma.m16n8k16, by the PTX ISA's formulas for the row and column of each element of a fragment.
static void multiply(Fibre *warp, int depth, float (*widen)(unsigned)) {
    float a[16][16], b[16][8];
    int lefts = depth / 2, rights = depth / 4;
    for (int lane = 0; lane < WARP; lane++) {
        int group = lane >> 2, member = lane % 4;
        unsigned short *halves = warp[lane].registers->halves;
        for (int i = 0; i < lefts; i++) {
            int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = widen(halves[i]);
        }
        for (int i = 0; i < rights; i++) b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = widen(halves[lefts + i]);
    }
    for (int lane = 0; lane < WARP; lane++) {
        float *floats = warp[lane].registers->floats;
        for (int i = 0; i < 4; i++) {
            float sum = floats[(lefts + rights) / 2 + i];
            int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
            for (int k = 0; k < depth; k++) sum += a[row][k] * b[k][column];
            floats[i] = sum;
        }
    }
}

// Each takes the thread's operands, and the place in the kernel that it was called from.
#define ACROSS_WARP(name, reads_row, action)                                \
    static void all_##name(Fibre *warp) { action; }                         \
    void warp_nvvm_##name(Registers *registers, void *place) {              \
        if (reads_row) check_shared((char *)registers->row, 16, 16, 0);     \
        fibres[thread].registers = registers;                               \
        fibres[thread].collective = all_##name;                             \
        yield(place);                                                       \
    }
ACROSS_WARP(ldmatrix_sync_aligned_m8n8_x4_b16_p3, 1, load_matrices(warp, 0))
ACROSS_WARP(ldmatrix_sync_aligned_m8n8_x4_trans_b16_p3, 1, load_matrices(warp, 1))
ACROSS_WARP(mma_m16n8k8_row_col_f32_f32, 0, multiply(warp, 8, from_half))
ACROSS_WARP(mma_m16n8k16_row_col_f32_f32, 0, multiply(warp, 16, from_half))
ACROSS_WARP(mma_m16n8k16_row_col_bf16, 0, multiply(warp, 16, from_bfloat))

// Up to the block's next barrier.
static const char *run_warp(int first, int threads) {
    Fibre *warp = &fibres[first];
    for (;;) {
        for (thread = first; thread < first + threads; thread++) {
            fibres[thread].collective = 0;
            swap(&scheduler, fibres[thread].stack);
            if (fault) return fault;
            if ((warp->collective || fibres[thread].collective) &&
                (threads < WARP || fibres[thread].barrier != warp->barrier))
                return "an instruction of a warp that not all its threads reach";
            if (!warp->collective && fibres[thread].barrier != fibres[0].barrier)
                return "a barrier that not every thread reaches";
        }
        if (!warp->collective) return 0;
        warp->collective(warp);
    }
}

static const char *run_block(int threads) {
    for (word at = 0; at < kernel->shared_bytes / 4; at++) {
        ((int *)kernel->shared)[at] = -1;
        uses[at].awaited = 0;
    }
    for (thread = 0; thread < threads; thread++) {
        void **top = (void **)(stacks[thread] + STACK_BYTES);
        top[-2] = begin;  // Where `swap` returns to, above the six registers that it pops.
        fibres[thread].stack = top - 8;
        fibres[thread].committed = fibres[thread].pending = 0;
    }
    do {
        phase++;
        for (int first = 0; first < threads; first += WARP) {
            const char *found = run_warp(first, threads - first < WARP ? threads - first : WARP);
            if (found) return found;
        }
    } while (fibres[0].barrier);
    return 0;
}

// Returns the first fault, or null. The kernel may touch global memory only within `bounds`, one for each pointer.
const char *launch(Kernel *which, int blocks, int threads, char **pointers, Range *bounds) {
    kernel = which, arguments = pointers, ranges = bounds, fault = 0;
    if (blocks < 1 || threads < 1 || threads > MAX_THREADS) return "an impossible grid";
    if (kernel->shared_bytes > SHARED_BYTES) return "too much static shared memory";
    for (block = 0; block < blocks && !fault; block++) fault = run_block(threads);
    return fault;
}
