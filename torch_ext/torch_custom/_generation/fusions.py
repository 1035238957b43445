def fuse(graph): pass
