# MobileNetV2 for ImageNet: "input" is float32 [1, 3, 224, 224], and "output" is [1, 1000] logits.

cpu_target(name = "host")

ptx_target(
    name = "ampere",
    sm = "sm_80",
    ptx = "7.0",
)

opencl_target(
    name = "phone",
    max_image_size = 16384,
)

scope_policy(
    name = "textures",
    activations = "texture",
    weights = "texture",
    overrides = {"classifier": "global"},
)

http_file(
    name = "mobilenet_weights",
    url = "https://huggingface.co/timm/mobilenetv2_100.ra_in1k/resolve/5afa12513b048c79b9147a5d210e9bdc50035481/model.safetensors",
    sha256 = "55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e",
    hint = "With no access to huggingface.co, build //models:mobilenet_offline: the same network with seeded weights.",
)

genrule(
    name = "mobilenet_onnx",
    srcs = ["mobilenet_v2.py", ":mobilenet_weights"],
    outs = ["mobilenet.onnx"],
    cmd = "$(PYTHON) $(location mobilenet_v2.py) --weights $(location :mobilenet_weights) $@",
)

model(
    name = "mobilenet",
    src = ":mobilenet_onnx",
    targets = [":host", ":ampere", ":phone"],
    scopes = ":textures",
)

# The same network with seeded weights. It needs no download, and its classes mean nothing.
genrule(
    name = "mobilenet_offline_onnx",
    srcs = ["mobilenet_v2.py"],
    outs = ["mobilenet_offline.onnx"],
    cmd = "$(PYTHON) $(location mobilenet_v2.py) --seed 0 $@",
)

model(
    name = "mobilenet_offline",
    src = ":mobilenet_offline_onnx",
    targets = [":host", ":ampere", ":phone"],
    scopes = ":textures",
)

# The names of ImageNet's classes, under "id2label". Only examples/classify.py reads them.
http_file(
    name = "imagenet_classes",
    url = "https://huggingface.co/microsoft/resnet-50/resolve/34c2154c194f829b11125337b98c8f5f9965ff19/config.json",
    sha256 = "a1be0f56d516d0b55f9844ce0fbfe5fb359195cba6c6c102d41ae6c202c84d5e",
)

# A sentence encoder, with the batch and the length chosen on each call. It takes int64 "input_ids",
# "attention_mask" and "token_type_ids", and gives "last_hidden_state".
http_file(
    name = "minilm_onnx",
    url = "https://huggingface.co/Xenova/all-MiniLM-L6-v2/resolve/751bff37182d3f1213fa05d7196b954e230abad9/onnx/model.onnx",
    sha256 = "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e",
)

model(
    name = "minilm",
    src = ":minilm_onnx",
    dims = {
        "batch_size": up_to(8),
        "sequence_length": up_to(512),
    },
    targets = [":host", ":ampere", ":phone"],
)
