// Embeds the compiled kernels. The build defines GDRPC_FATBIN as their file's path.

asm(".pushsection .rodata\n"
    ".balign 16\n"
    ".globl gdrpc_cuda_image\n"
    ".hidden gdrpc_cuda_image\n"
    "gdrpc_cuda_image:\n"
    ".incbin \"" GDRPC_FATBIN
    "\"\n"
    ".popsection\n");
