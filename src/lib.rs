//! A CUDA-backed deep learning engine with exact per-example gradients.
