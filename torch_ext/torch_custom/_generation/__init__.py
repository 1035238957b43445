"""Replays the decoding steps of transformers' `generate` and `generate_batch`. See docs/generation.md.

Note [Replayed decoding]

A model's step is traced once, as the ops that it dispatches (model_step.py). Its cache is then a set of
pages, and its lengths are tensors, so the trace holds at any length. A few runs of ops become single kernels
that round as the ops do (fusions.py). The result runs as one op, whose plan the shim repeats.

The trace is only as good as the Python that it leaves out. So it is made only for transformers' own modules,
without hooks, and is dropped when one of their attributes changes. A step that reads from the device is not traced.
"""
