name: B200
reported_as: "B200"
usable_gib: 178.3
capability: 10.0
tflops: 2250
# Assumed, not measured: what large products, elementwise kernels and an all-reduce sustain.
rates: {tflops: 1500, memory_gbps: 6500, link_gbps: 700}
