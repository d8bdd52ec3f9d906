name: RTX 5090
reported_as: "5090"
usable_gib: 31.3
capability: 12.0
tflops: 209.5
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 190, memory_gbps: 1600, link_gbps: 16}
