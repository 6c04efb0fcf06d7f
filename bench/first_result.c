/* Runs a model from a fresh process: first_result WEIGHTS THREADS
 * Prints the monotonic clock at its first result, and then the seconds of each later run. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#include "model.h"

enum { LATER_RUNS = 30 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static size_t bytes(const BuildtcTensorInfo *info) {
    size_t size = info->dtype.bits / 8;
    for (int axis = 0; axis < info->num_shape; axis++) size *= info->shape[axis];
    return size;
}

static void *allocate(size_t size) { return aligned_alloc(64, (size + 63) / 64 * 64); }

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    BuildtcContext context = {.pool = model_create_pool(atoi(argv[2]))};
    const BuildtcMetadata *metadata = model_metadata();
    void *arguments[metadata->num_inputs + metadata->num_outputs + 2], **next = arguments;
    for (int i = 0; i < metadata->num_inputs; i++)
        *next++ = memset(allocate(bytes(metadata->inputs + i)), 0, bytes(metadata->inputs + i));
    for (int i = 0; i < metadata->num_outputs; i++) *next++ = allocate(bytes(metadata->outputs + i));
    *next++ = mmap(NULL, model_WEIGHTS_BYTES, PROT_READ, MAP_SHARED | MAP_POPULATE, open(argv[1], O_RDONLY), 0);
    if (model_WEIGHTS_BYTES > 0 && next[-1] == MAP_FAILED) return perror(argv[1]), 1;
    *next++ = allocate(model_WORKSPACE_BYTES);

    for (int run = 0; run <= LATER_RUNS; run++) {
        double start = run ? now() : 0;
        if (model_run_steps(arguments, 0, model_NUM_STEPS, &context)) return fputs(context.message, stderr), 1;
        printf("%.9f\n", now() - start);
    }
    return 0;
}
