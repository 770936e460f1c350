"""Print an estimate, not a measurement, of a step's time with sequence parallelism, as a Markdown table.

    python recipes/benchmarks/estimate_scaling.py

The model has Llama-3.1-8B's shape, multiplies in int8, keeps its activations, and runs under DDP. Each row is one
document, of which each GPU holds 4,096 tokens. A GPU sends at its link's rate, with no latency, and nothing overlaps.
"""

from qtrain.distributed.heads import HeadLayout

LAYERS, QUERY_HEADS, KEY_HEADS, HEAD_SIZE, TOKENS = 32, 32, 8, 128, 4096
GRADIENT_BYTES = 4 * 41_943_040

# Measured on an H200 (the first) and an H100; docs/performance.md has the commands.
SECONDS_PER_TOKEN = 0.262 / 8192  # 4x2048:keep, less its attention
SECONDS_PER_PAIR = 1.75 / 32768**2  # attention's kernels at 1x32768
CODEC_SECONDS_PER_VALUE = {"none": 8 / 3.02e12, "fp8": 284e-6 / 2**27, "int8": 315e-6 / 2**27}  # `none` copies twice

# Assumed: bytes a second out of each GPU.
LINKS = {"NVLink, 300 GB/s": 300e9, "PCIe, 20 GB/s": 20e9, "Ethernet, 25 Gb/s": 25e9 / 8}


def step_seconds(gpus: int, group: int, link: float, codec: str) -> float:
    layout = HeadLayout.choose(QUERY_HEADS, KEY_HEADS, group)
    heads = 4 * layout.bundles * (layout.queries + 1)  # q, k, v, the output, and their gradients
    uncompressed = {"none": heads, "fp8": layout.bundles, "int8": 0}[codec]
    token_bytes = uncompressed * 2 * HEAD_SIZE + (heads - uncompressed) * (HEAD_SIZE + 4)
    sent = LAYERS * TOKENS * token_bytes * (group - 1) / group + 2 * GRADIENT_BYTES * (gpus - 1) / gpus
    coding = LAYERS * heads * HEAD_SIZE * CODEC_SECONDS_PER_VALUE[codec]
    return TOKENS * (SECONDS_PER_TOKEN + TOKENS * group * SECONDS_PER_PAIR + coding) + sent / link


def main() -> None:
    print("| GPUs | Row | Link | `none` | `fp8` | `int8` | `int8` saves |\n|---|---|---|---|---|---|---|")
    for gpus, group in [(8, 8), (64, 32)]:
        for name, link in LINKS.items():
            seconds = [step_seconds(gpus, group, link, codec) for codec in CODEC_SECONDS_PER_VALUE]
            times = " | ".join(f"{time * 1e3:,.0f}" for time in seconds)
            print(
                f"| {gpus} | {TOKENS * group:,} over {group} | {name} | {times} | {1 - seconds[2] / seconds[0]:.0%} |"
            )


if __name__ == "__main__":
    main()
