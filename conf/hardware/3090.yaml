name: RTX 3090
reported_as: "3090"
usable_gib: 23.5
capability: 8.6
tflops: 71
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 65, memory_gbps: 830, link_gbps: 8}
