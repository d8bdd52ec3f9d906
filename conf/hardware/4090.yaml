name: RTX 4090
reported_as: "4090"
usable_gib: 23.5
capability: 8.9
tflops: 165.2
