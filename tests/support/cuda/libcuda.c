// libcuda.so.1 as cuda-bindings sees it: one function that finds all the others. driver.py does the finding.

void *(*find_function)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    *function = find_function(name, version);
    if (status) *status = !*function;
    return 0;
}
