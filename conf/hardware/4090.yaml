name: RTX 4090
reported_as: "4090"
usable_gib: 23.5
capability: 8.9
tflops: 165.2
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 150, memory_gbps: 900, link_gbps: 8}
