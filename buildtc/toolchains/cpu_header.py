"""The header of one model's CPU library, for C99 and C++.

Any number of them can be in one file. A name from the model appears only after a prefix, or quoted in a comment.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from buildtc.artifacts.cpu_abi import MAX_THREADS, STATUSES

_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "float32": "float", "float64": "double"}

_STATUSES = ",\n".join(f"    /* {text} */\n    BUILDTC_{name} = {code}" for code, (name, text) in enumerate(STATUSES))
_SHARED = f"""\
#ifndef BUILDTC_TYPES_1
#define BUILDTC_TYPES_1

enum {{
{_STATUSES}
}};

/* DLPack's DLDataType. The codes are 0 for int, 1 for uint, 2 for float and 6 for bool. */
typedef struct BuildtcDataType {{
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
}} BuildtcDataType;

/* A run-time dimension holds its bound. */
typedef struct BuildtcTensorInfo {{
    const char *name;
    const int64_t *shape;
    int64_t num_shape;
    BuildtcDataType dtype;
}} BuildtcTensorInfo;

/* An entry of weights.bin. data_bytes is NULL. */
typedef struct BuildtcConstantInfo {{
    const char *name_hint;
    int64_t byte_offset;
    int64_t data_len;
    const void *data_bytes;
}} BuildtcConstantInfo;

/* Laid out as TVMMetadata, version 1. */
typedef struct BuildtcMetadata {{
    int64_t version;
    const BuildtcTensorInfo *inputs;
    int64_t num_inputs;
    const BuildtcTensorInfo *outputs;
    int64_t num_outputs;
    const BuildtcTensorInfo *workspace_pools;
    int64_t num_workspace_pools;
    const BuildtcConstantInfo *constant_pools;
    int64_t num_constant_pools;
    const char *mod_name;
}} BuildtcMetadata;

typedef struct BuildtcDimension {{
    const char *name;
    int64_t bound;
}} BuildtcDimension;

typedef struct BuildtcPool BuildtcPool;

/* Zero it, set what you need, and use it for one call at a time. */
typedef struct BuildtcContext {{
    BuildtcPool *pool;     /* From this model's create_pool. NULL runs on the calling thread. */
    const int64_t *dims;   /* A value for each run-time dimension. */
    int32_t error;         /* What the last call returned. */
    int32_t error_step;    /* After BUILDTC_BAD_INDEX, the step that met it. Otherwise -1. */
    const char *message;   /* The same in words. The library owns it. */
    uint64_t cpu_features; /* The library's note of what it found, so that it asks the CPU only once. */
}} BuildtcContext;

#endif"""


def source(mod_name: str, program: Mapping[str, Any]) -> str:
    *_, (_, weights), (_, workspace) = program["arguments"]
    dimensions, metadata = program["dimensions"], program["metadata"]
    counts = {"WEIGHTS_BYTES": weights, "WORKSPACE_BYTES": workspace, "NUM_STEPS": len(program["steps"])}
    defines = [f"#define {mod_name}_{name} {n}" for name, n in (counts | {"NUM_DIMS": len(dimensions)}).items()]
    for number, (name, entry) in enumerate(zip(_identifiers("DIM", dimensions), dimensions, strict=True)):
        place = f"The place of {_quoted(entry['name'])} in context->dims. Its value is from 1 to {entry['bound']}."
        defines.append(f"#define {mod_name}_{name} {number} /* {place} */")
    parameters = []
    for side, qualifier in (("input", "const "), ("output", "")):
        infos = metadata[f"{side}s"]
        for name, info, shape in zip(_identifiers(side, infos), infos, program[f"{side}_shapes"], strict=True):
            sizes = (f"{'up to ' * (most != size)}{most}" for most, size in zip(info["shape"], shape, strict=True))
            comment = f"{_quoted(info['name'])}: {info['dtype']} [{', '.join(sizes)}]"
            element = _C_TYPES.get(info["dtype"], f"{info['dtype']}_t")
            parameters.append(f"    {qualifier}{element} *{name}, /* {comment} */")
    constants, ports = "\n".join(defines), "\n".join(parameters)
    return f"""\
/* The interface of lib{mod_name}.so. Written by buildtc. */
#ifndef {mod_name}_BUILDTC_H
#define {mod_name}_BUILDTC_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{_SHARED}

{constants}

/* Runs the model, and returns BUILDTC_OK or another status. It allocates nothing. Tensors are row-major and packed
 * at the sizes of this call, and an output or the workspace may overlap no other argument. */
int32_t {mod_name}_run_model(
{ports}
    const void *weights, /* The {mod_name}_WEIGHTS_BYTES of the weights.bin beside this file. */
    void *workspace, /* {mod_name}_WORKSPACE_BYTES, with any content. Both are fastest aligned to 64 bytes. */
    BuildtcContext *context /* May be NULL if all sizes are fixed. */
);

/* Runs some of the steps. `arguments` holds those of run_model, without the context. */
int32_t {mod_name}_run_steps(void *const *arguments, int64_t first, int64_t count, BuildtcContext *context);

const BuildtcMetadata *{mod_name}_metadata(void);

/* The run-time dimensions, in the order of context->dims, and then an entry whose name is NULL. */
const BuildtcDimension *{mod_name}_dimensions(void);

/* Checks context->dims, and writes the num_shape sizes that they give to the input or output with this number. */
int32_t {mod_name}_input_shape(int64_t number, int64_t *shape, BuildtcContext *context);
int32_t {mod_name}_output_shape(int64_t number, int64_t *shape, BuildtcContext *context);

/* `threads` counts the caller's, and is at most {MAX_THREADS}. With 1 or no memory, the pool is NULL and valid. */
BuildtcPool *{mod_name}_create_pool(int32_t threads);
void {mod_name}_destroy_pool(BuildtcPool *pool);

/* What the CPU has, as context->cpu_features records it. */
uint64_t {mod_name}_cpu_features(void);

#ifdef __cplusplus
}}
#endif

#endif
"""


def _identifiers(prefix: str, entries: Iterable[Mapping[str, Any]]) -> list[str]:
    """Distinct, whatever the names are."""
    names: dict[str, None] = {}
    for number, entry in enumerate(entries):
        name = "_".join([prefix, *re.findall("[A-Za-z0-9]+", entry["name"][:64])])
        while name in names:
            name += f"_{number}"
        names[name] = None
    return list(names)


def _quoted(text: str) -> str:
    """As a C string that can neither end a comment nor hold a trigraph."""
    content = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(c) if 32 <= c < 127 and c not in b'"*?\\' else f"\\{c:03o}" for c in content) + '"'
