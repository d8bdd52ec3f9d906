name: V100 32 GB
reported_as: "V100"
usable_gib: 31.7
capability: 7.0
tflops: 125
