name: RTX 3080
reported_as: "3080"
usable_gib: 9.7
capability: 8.6
tflops: 59.5
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 55, memory_gbps: 680, link_gbps: 8}
