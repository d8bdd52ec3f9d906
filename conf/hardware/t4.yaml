name: T4
reported_as: "T4"
usable_gib: 14.74
capability: 7.5
tflops: 65
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 30, memory_gbps: 250, link_gbps: 6}
