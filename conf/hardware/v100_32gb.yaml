name: V100 32 GB
reported_as: "V100"
usable_gib: 31.7
capability: 7.0
tflops: 125
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 90, memory_gbps: 780, link_gbps: 100}
