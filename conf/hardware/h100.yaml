name: H100 SXM
reported_as: "H100 80GB HBM3"
usable_gib: 79.1
capability: 9.0
tflops: 989
