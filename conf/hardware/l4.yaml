name: L4
reported_as: "L4"
usable_gib: 22.0
capability: 8.9
tflops: 121
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 65, memory_gbps: 250, link_gbps: 8}
