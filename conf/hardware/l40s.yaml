name: L40S
reported_as: "L40S"
usable_gib: 44.3
capability: 8.9
tflops: 362
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 220, memory_gbps: 700, link_gbps: 16}
