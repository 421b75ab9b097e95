"""Grouped GEMM and SwiGLU for experts, in torch and in C++."""
