"""What torchvision's detection ops need, in float32 and float64."""
