# Section 4.3 of the paper, and the default lambda.
# Keys that have no effect on the model or the data are passed over.
model:
  encoder_dim: [50, 100, 200, 500]
  l2: [null, 1.0e-7, 1.0e-6, 1.0e-5, 1.0e-4, 1.0e-3, 1.0e-2, 0.1, 1, 10, 100, 1000, 10000]
  lstm_dim: [32, 64, 128, 256]
  fusion_dim: [32, 64, 128, 256, 512]
