name: RTX 3080
reported_as: "3080"
usable_gib: 9.7
capability: 8.6
tflops: 59.5
