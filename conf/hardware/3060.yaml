name: RTX 3060
reported_as: "3060"
usable_gib: 11.6
capability: 8.6
tflops: 25.5
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 24, memory_gbps: 320, link_gbps: 8}
