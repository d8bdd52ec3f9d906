name: RTX 3090
reported_as: "3090"
usable_gib: 23.5
capability: 8.6
tflops: 71
