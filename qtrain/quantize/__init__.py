"""Private. Calibrated quantization: GPTQ and QuIP#, one block of the model at a time."""
