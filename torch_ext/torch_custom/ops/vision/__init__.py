"""torchvision's ops. They exist only once it is imported, so _patches/torchvision.py registers them."""
