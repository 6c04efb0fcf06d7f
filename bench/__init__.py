"""Times buildtc beside its peers, interleaved in one run, on any ONNX files: `python -m bench --help`."""
