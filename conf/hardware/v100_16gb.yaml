name: V100 16 GB
reported_as: "V100"
usable_gib: 15.7
capability: 7.0
tflops: 125
