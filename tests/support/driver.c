/* Runs net.h's model on raw files: driver THREADS RUNS WEIGHTS [DIMENSION...] < inputs > outputs
 * The exit status is the library's. Each buffer ends at a page that cannot be touched. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "net.h"

static BuildtcContext context;

static void check(int status) {
    if (status == BUILDTC_OK) return;
    fprintf(stderr, "%s, at step %d\n", context.message, context.error_step);
    exit(status);
}

static void *fenced(size_t size, FILE *source) {
    size_t page = sysconf(_SC_PAGESIZE), whole = (size + page - 1) / page * page;
    char *memory = mmap(NULL, whole + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mprotect(memory + whole, page, PROT_NONE)) abort();
    memory = memset(memory + whole - size, 0xff, size);
    if (source && fread(memory, 1, size, source) != size) abort();
    return size ? memory : NULL;
}

int main(int argc, char **argv) {
    const BuildtcMetadata *metadata = net_metadata();
    int64_t dims[16], shape[16], inputs = metadata->num_inputs, ports = inputs + metadata->num_outputs;
    for (int i = 4; i < argc; i++) dims[i - 4] = atoll(argv[i]);
    context.dims = argc > 4 ? dims : NULL;
    context.pool = net_create_pool(atoi(argv[1]));

    void *arguments[ports + 2];
    size_t sizes[ports];
    for (int i = 0; i < ports; i++) {
        const BuildtcTensorInfo *info = i < inputs ? metadata->inputs + i : metadata->outputs + (i - inputs);
        check(i < inputs ? net_input_shape(i, shape, &context) : net_output_shape(i - inputs, shape, &context));
        sizes[i] = info->dtype.bits / 8;
        for (int axis = 0; axis < info->num_shape; axis++) sizes[i] *= shape[axis];
        if (i >= inputs) {
            fwrite(&info->num_shape, 8, 1, stdout);
            fwrite(shape, 8, info->num_shape, stdout);
        }
        arguments[i] = fenced(sizes[i], i < inputs ? stdin : NULL);
    }
    arguments[ports] = fenced(net_WEIGHTS_BYTES, fopen(argv[3], "rb"));
    arguments[ports + 1] = fenced(net_WORKSPACE_BYTES, NULL);

    for (int run = atoi(argv[2]); run > 0; run--) {
        check(net_run_steps(arguments, 0, net_NUM_STEPS, &context));
        if (run == 2) usleep(300000); /* The workers go to sleep, and must be woken. */
    }
    for (int i = inputs; i < ports; i++) fwrite(arguments[i], 1, sizes[i], stdout);
    net_destroy_pool(context.pool);
    return 0;
}
