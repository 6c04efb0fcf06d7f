/* Prints MobileNetV2's likeliest class and its logit: classify WEIGHTS IMAGE
 * IMAGE holds 1 x 3 x 224 x 224 normalised float32 values. This file is both C and C++. */
#define _DEFAULT_SOURCE 1
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "mobilenet.h"

static const void *map(const char *path, size_t size) {
    int file = open(path, O_RDONLY);
    void *content = MAP_FAILED;
    if (file >= 0 && lseek(file, 0, SEEK_END) == (off_t)size)
        content = mmap(NULL, size, PROT_READ, MAP_SHARED | MAP_POPULATE, file, 0);
    if (content == MAP_FAILED) {
        fprintf(stderr, "%s is not a readable file of %zu bytes\n", path, size);
        exit(1);
    }
    close(file);
    return content;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fputs("usage: classify WEIGHTS IMAGE\n", stderr);
        return 2;
    }
    const void *weights = map(argv[1], mobilenet_WEIGHTS_BYTES);
    const float *image = (const float *)map(argv[2], 3 * 224 * 224 * sizeof(float));
    void *workspace = aligned_alloc(64, mobilenet_WORKSPACE_BYTES);
    float logits[1000];

    BuildtcContext context;
    memset(&context, 0, sizeof context);
    context.pool = mobilenet_create_pool(2);
    int status = mobilenet_run_model(image, logits, weights, workspace, &context);
    mobilenet_destroy_pool(context.pool);
    free(workspace);
    if (status != BUILDTC_OK) {
        fprintf(stderr, "%s: %s\n", mobilenet_metadata()->mod_name, context.message);
        return 1;
    }

    int best = 0;
    for (int i = 1; i < 1000; i++)
        if (logits[i] > logits[best]) best = i;
    printf("%d %g\n", best, logits[best]);
    return 0;
}
