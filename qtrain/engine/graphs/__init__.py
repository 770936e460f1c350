"""CUDA graphs of the decoder's passes, which otherwise wait on Python unless they are long."""
