"""From kernel IR to machine code: the table of targets, the LLVM printer and the linker."""
