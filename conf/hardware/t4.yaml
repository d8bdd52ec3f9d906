name: T4
reported_as: "T4"
usable_gib: 14.74
capability: 7.5
tflops: 65
